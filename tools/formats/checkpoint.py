"""Match a file's tensors to the weights that the decoder names."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...backends.checkpoint import Checkpoint, IdentifiedRead, StoredTensor, digest
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.errors import Error
from .bitnet import i2_s_matrix
from .config import ATTENTION, MLP, Quantization, config_from_gguf
from .tensors import FileTensor, Inventory, check_extents, damaged, read_floats, stored_tensor
from .ternary import as_fairy2i, as_ternary, exact_ternary_group

# Our name for each weight, then its names in the first two of these. LLaDA's safetensors have their own.
SAFETENSORS, GGUF, LLADA = range(3)
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    "attention_sub_norm": ("model.layers.{}.self_attn.attn_sub_norm", "blk.{}.attn_sub_norm"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "mlp_sub_norm": ("model.layers.{}.mlp.ffn_sub_norm", "blk.{}.ffn_sub_norm"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "output_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
LLADA_NAMES = {
    "embedding": "wte",
    "attention_norm": "blocks.{}.attn_norm",
    "query": "blocks.{}.q_proj",
    "key": "blocks.{}.k_proj",
    "value": "blocks.{}.v_proj",
    "output": "blocks.{}.attn_out",
    "mlp_norm": "blocks.{}.ff_norm",
    "gate": "blocks.{}.ff_proj",
    "up": "blocks.{}.up_proj",
    "down": "blocks.{}.ff_out",
    "output_norm": "ln_f",
    "head": "ff_out",
}
ROTATED = (".query", ".key", ".query_bias", ".key_bias")


def checkpoint_from_safetensors(
    folder: Path,
    config: DecoderConfig,
    tensors: list[FileTensor],
    quant: str | None,
    quantization: Quantization | None = None,
    naming: int = SAFETENSORS,
) -> Checkpoint:
    # Old Llama checkpoints carry a copy of RoPE's table, which transformers ignores too.
    found = by_name([tensor for tensor in tensors if not tensor.name.endswith(".rotary_emb.inv_freq")])
    if file_name("head", naming) in found:  # as in transformers, a stored head outranks the config
        config = replace(config, tied_head=False)
    if quantization and quant == "fairy2i":
        raise Error(f"{folder} is quantised already: leave out --quant, or give Fairy2i's master weights")
    files = Inventory(folder, found)

    def weight(name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored_name = file_name(name, naming)
        if quantization and is_projection(name):
            return quantization.matrix(files, stored_name, shape)
        if quantization and name.endswith("_bias"):
            return quantization.bias(files, stored_name, shape)
        return converted(name, files.take(stored_name, shape), quant, default="q8_0")

    weights = {name: weight(name, shape) for name, shape in weight_shapes(config).items()}
    files.refuse_leftovers()
    return identified(config, weights, tensors, quantization)


def checkpoint_from_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: list[FileTensor], quant: str | None
) -> Checkpoint:
    embeddings = (tensor for tensor in tensors if tensor.name == file_name("embedding", GGUF))
    rows = next((tensor.shape[0] for tensor in embeddings if tensor.shape), 1)  # if absent, `take` says so
    config = config_from_gguf(path, metadata, rows)
    found = by_name(tensors)
    config = replace(
        config,
        tied_head=file_name("head", GGUF) not in found,
        biases=tuple(name for name in ATTENTION + MLP if file_name(f"0.{name}_bias", GGUF) in found),
    )
    files = Inventory(path, found)
    if "rope_freqs.weight" in found:
        config = _slow_rope(config, files.take("rope_freqs.weight", (config.head_dim // 2,)))
    matched = {
        name: files.take(file_name(name, GGUF), shape) for name, shape in weight_shapes(config).items()
    }
    files.refuse_leftovers()

    matrices = [tensor for tensor in matched.values() if len(tensor.shape) == 2]
    [(kind, _)] = Counter(tensor.kind for tensor in matrices).most_common(1)
    if quant not in (None, "none", kind.lower()) and not any(tensor.encoding.is_dense for tensor in matrices):
        raise Error(f"{path} is already {kind}: leave out --quant, or convert an F16 file to {quant}")

    def weight(name: str, tensor: FileTensor) -> StoredTensor:
        interleaved = metadata["general.architecture"] in ("llama", "llada") and name.endswith(ROTATED)
        head = config.head_dim if interleaved else 0
        if tensor.kind == "I2_S" and len(tensor.shape) == 2:
            return i2_s_matrix(tensor, head)
        # bitnet.cpp's files keep a float16 head, which would be over half of the bytes of each step.
        return converted(name, tensor, quant, "q8_0" if kind == "I2_S" else None, head)

    weights = {name: weight(name, tensor) for name, tensor in matched.items()}
    return identified(config, weights, tensors)


def file_name(name: str, container: int) -> str:
    layer, _, role = name.rpartition(".")
    owner = role.removesuffix("_bias").removesuffix("_input_norm")
    suffix = {"": "weight", "_bias": "bias", "_input_norm": "rms_norm.weight"}[role.removeprefix(owner)]
    stem = f"model.transformer.{LLADA_NAMES[owner]}" if container == LLADA else NAMES[owner][container]
    return f"{stem.format(layer)}.{suffix}"


def is_projection(name: str) -> bool:
    return name.rpartition(".")[2] in ATTENTION + MLP


def converted(
    name: str, tensor: FileTensor, quant: str | None, default: str | None, interleaved_head: int = 0
) -> StoredTensor:
    """What `quant` makes of a tensor. Only dense matrices change."""
    read_as = partial(stored_tensor, tensor, interleaved_head=interleaved_head)
    if quant == "none" or len(tensor.shape) == 1 or not tensor.encoding.is_dense:
        return read_as(None)
    if quant == "fairy2i":
        stays_real = name == "embedding" or any(size % 2 for size in tensor.shape)
        return read_as("q8_0") if stays_real else as_fairy2i(read_as(None))
    if quant is None and (group := exact_ternary_group(tensor)):
        return as_ternary(read_as(None), group)
    return read_as(quant or default)


def by_name(tensors: list[FileTensor]) -> dict[str, FileTensor]:
    check_extents(tensors)
    found: dict[str, FileTensor] = {}
    for tensor in tensors:
        if found.setdefault(tensor.name, tensor) is not tensor:
            raise damaged(tensor.path, f"{tensor.name!r:.100} appears twice")
    return found


def _slow_rope(config: DecoderConfig, tensor: FileTensor) -> DecoderConfig:
    """GGUF holds Llama 3's scaling as a divisor for each frequency."""
    divisors = read_floats(tensor)
    if divisors.min() <= 0:
        raise damaged(tensor.path, f"{tensor.name!r} is not positive")
    return replace(config, rope_frequencies=tuple(np.divide(config.rope_frequencies, divisors).tolist()))


def identified(
    config: DecoderConfig, weights: Mapping[str, StoredTensor], tensors: list[FileTensor], *settings: object
) -> Checkpoint:
    @cache
    def files() -> list[str]:
        def content(path: Path) -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

        return sorted(map(content, {tensor.path for tensor in tensors}))

    def read(name: str) -> IdentifiedRead:
        return IdentifiedRead(
            weights[name].read, lambda: digest(files(), name, weights[name].format, settings)
        )

    return Checkpoint(config, {name: replace(weight, read=read(name)) for name, weight in weights.items()})
