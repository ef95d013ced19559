"""Match the tensors of transformers' RobertaForMaskedLM to the weights that the encoder names."""

from dataclasses import replace
from pathlib import Path

from ...backends.checkpoint import Checkpoint, Progress, no_progress
from ...refimpl.decoder import DecoderConfig, weight_shapes
from .checkpoint import identified, match_tables
from .config import UNUSED_POSITIONS
from .containers.inventory import Inventory
from .containers.tensors import FileTensor, damaged, stored_tensor
from .conversion import converted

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
HEAD_BIASES = ("lm_head.decoder.bias", "lm_head.bias")  # transformers ties them, and saves one or both


def roberta_checkpoint(
    folder: Path,
    config: DecoderConfig,
    tensors: list[FileTensor],
    quant: str | None,
    *,
    progress: Progress = no_progress,
) -> Checkpoint:
    files = Inventory(folder, tensors)
    config, words = match_tables(files, config, f"{NAMES['embedding']}.weight", f"{NAMES['head']}.weight")

    def match(name: str, shape: tuple[int, ...]) -> FileTensor:
        if name == "embedding":
            return files.take(words, shape)
        if name == "embedding_bias":  # every token is of the first type
            types = files.take(f"{_EMBEDDINGS}.token_type_embeddings.weight")
            if types.shape[1:] != shape or not types.shape[0]:
                raise damaged(types.path, f"{types.name!r:.100} has the shape {types.shape}")
            return replace(types, shape=shape)
        if name == "positions":
            rows = config.context + UNUSED_POSITIONS
            table = files.take(f"{_EMBEDDINGS}.position_embeddings.weight", (rows, config.width))
            return table.rows(UNUSED_POSITIONS, rows)
        if name == "head_bias":
            stored = [bias for bias in HEAD_BIASES if files.find(bias)] or [HEAD_BIASES[-1]]
            first, *_ = (files.take(bias, shape) for bias in stored)
            return first
        layer, _, role = name.rpartition(".")
        stem = NAMES[role.removesuffix("_bias")].format(layer)
        return files.take(f"{stem}.{'bias' if role.endswith('_bias') else 'weight'}", shape)

    matched = {name: match(name, shape) for name, shape in weight_shapes(config).items()}
    files.refuse_leftovers()
    positions = stored_tensor(matched.pop("positions"))  # a table that is only looked up stays dense
    weights = {"positions": positions} | converted(matched, quant, "q8_0", progress)
    return identified(config, weights, tensors, progress)
