"""Match the tensors of transformers' RobertaForMaskedLM to the weights that the encoder names."""

from dataclasses import replace
from pathlib import Path

from ...backends.checkpoint import Checkpoint, StoredTensor
from ...refimpl.decoder import DecoderConfig, weight_shapes
from .checkpoint import by_name, converted, identified
from .config import UNUSED_POSITIONS
from .tensors import FileTensor, Inventory, damaged, stored_tensor

_EMBEDDINGS, _LAYER = "roberta.embeddings", "roberta.encoder.layer.{}"
NAMES = {
    "embedding": f"{_EMBEDDINGS}.word_embeddings",
    "embedding_norm": f"{_EMBEDDINGS}.LayerNorm",
    "query": f"{_LAYER}.attention.self.query",
    "key": f"{_LAYER}.attention.self.key",
    "value": f"{_LAYER}.attention.self.value",
    "output": f"{_LAYER}.attention.output.dense",
    "attention_norm": f"{_LAYER}.attention.output.LayerNorm",
    "up": f"{_LAYER}.intermediate.dense",
    "down": f"{_LAYER}.output.dense",
    "mlp_norm": f"{_LAYER}.output.LayerNorm",
    "transform": "lm_head.dense",
    "output_norm": "lm_head.layer_norm",
    "head": "lm_head.decoder",
}
# A classifier's first layer, and the integers 0, 1, 2 and so on.
UNUSED = ("roberta.pooler.", f"{_EMBEDDINGS}.position_ids")
HEAD_BIASES = ("lm_head.decoder.bias", "lm_head.bias")  # transformers ties them, and saves one or both


def roberta_checkpoint(
    folder: Path, config: DecoderConfig, tensors: list[FileTensor], quant: str | None
) -> Checkpoint:
    found = by_name([tensor for tensor in tensors if not tensor.name.startswith(UNUSED)])
    if f"{NAMES['head']}.weight" in found:
        config = replace(config, tied_head=False)
    files = Inventory(folder, found)

    def weight(name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name == "embedding_bias":  # every token is of the first type
            types = files.take(f"{_EMBEDDINGS}.token_type_embeddings.weight")
            if types.shape[1:] != shape or not types.shape[0]:
                raise damaged(types.path, f"{types.name!r} has the shape {types.shape}")
            return stored_tensor(replace(types, shape=shape))
        if name == "positions":
            rows = config.context + UNUSED_POSITIONS
            table = files.take(f"{_EMBEDDINGS}.position_embeddings.weight", (rows, config.width))
            start = table.offset + UNUSED_POSITIONS * table.row_bytes
            return stored_tensor(replace(table, offset=start, shape=shape))
        if name == "head_bias":
            stored = [bias for bias in HEAD_BIASES if bias in found] or [HEAD_BIASES[-1]]
            first, *_ = (files.take(bias, shape) for bias in stored)
            return stored_tensor(first)
        layer, _, role = name.rpartition(".")
        stem = NAMES[role.removesuffix("_bias")].format(layer)
        tensor = files.take(f"{stem}.{'bias' if role.endswith('_bias') else 'weight'}", shape)
        return converted(name, tensor, quant, default="q8_0")

    weights = {name: weight(name, shape) for name, shape in weight_shapes(config).items()}
    files.refuse_leftovers()
    return identified(config, weights, tensors)
