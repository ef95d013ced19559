"""Match a file's tensors to the weights that the decoder names."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...backends.checkpoint import Checkpoint
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.errors import Error
from ...refimpl.weights import dequantize
from .config import ATTENTION, MLP, config_from_gguf
from .tensors import FileTensor, check_extents, damaged, stored_tensor

# Our name for each weight, then its names in these two containers.
SAFETENSORS, GGUF = 0, 1
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "query_norm": ("model.layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm"),
    "key_norm": ("model.layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "output_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
ROTATED = (".query", ".key", ".query_bias", ".key_bias")


def checkpoint_from_safetensors(
    folder: Path, config: DecoderConfig, tensors: list[FileTensor], quant: str | None
) -> Checkpoint:
    # Old Llama checkpoints carry a copy of RoPE's table, which transformers ignores too.
    found = _by_name([tensor for tensor in tensors if not tensor.name.endswith(".rotary_emb.inv_freq")])
    if _file_name("head", SAFETENSORS) in found:  # as in transformers, a stored head outranks the config
        config = replace(config, tied_head=False)
    return _checkpoint(config, _match(folder, config, found, SAFETENSORS), quant, interleaved=False)


def checkpoint_from_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: list[FileTensor], quant: str | None
) -> Checkpoint:
    embeddings = (tensor for tensor in tensors if tensor.name == _file_name("embedding", GGUF))
    rows = next((tensor.shape[0] for tensor in embeddings if tensor.shape), 1)  # `_match` reports its absence
    config = config_from_gguf(path, metadata, rows)
    found = _by_name(tensors)
    config = replace(
        config,
        tied_head=_file_name("head", GGUF) not in found,
        biases=tuple(name for name in ATTENTION + MLP if _file_name(f"0.{name}_bias", GGUF) in found),
    )
    if divisors := found.pop("rope_freqs.weight", None):
        config = _slow_rope(config, divisors)
    matched = _match(path, config, found, GGUF)

    matrices = [tensor for tensor in matched.values() if len(tensor.shape) == 2]
    if quant and not any(tensor.encoding.is_dense for tensor in matrices):
        [(kind, _)] = Counter(tensor.kind for tensor in matrices).most_common(1)
        if kind.lower() != quant:
            raise Error(f"{path} is already {kind}: leave out --quant, or convert an F16 file to {quant}")
    return _checkpoint(config, matched, quant, interleaved=metadata["general.architecture"] == "llama")


def _file_name(name: str, container: int) -> str:
    layer, _, role = name.rpartition(".")
    stem = NAMES[role.removesuffix("_bias")][container].format(layer)
    return f"{stem}.bias" if role.endswith("_bias") else f"{stem}.weight"


def _by_name(tensors: list[FileTensor]) -> dict[str, FileTensor]:
    check_extents(tensors)
    found: dict[str, FileTensor] = {}
    for tensor in tensors:
        if found.setdefault(tensor.name, tensor) is not tensor:
            raise damaged(tensor.path, f"{tensor.name!r:.100} appears twice")
    return found


def _match(
    path: Path, config: DecoderConfig, found: Mapping[str, FileTensor], container: int
) -> dict[str, FileTensor]:
    """The tensors under our names. One left over would mean arithmetic that we do not do."""
    matched, unused = {}, dict(found)
    for name, shape in weight_shapes(config).items():
        file_name = _file_name(name, container)
        if file_name not in unused:
            raise Error(f"{path} lacks the tensor {file_name!r}: use a whole Llama, Qwen2 or Qwen3 model")
        matched[name] = unused.pop(file_name)
        _check_shape(matched[name], shape)
    if extra := next(iter(unused.values()), None):
        raise Error(f"{extra} has no place in this architecture: use a plain Llama, Qwen2 or Qwen3 model")
    return matched


def _check_shape(tensor: FileTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise Error(f"{tensor} has shape {tensor.shape}, not the configuration's {shape}: download it again")


def _slow_rope(config: DecoderConfig, tensor: FileTensor) -> DecoderConfig:
    """GGUF holds Llama 3's scaling as a divisor for each frequency."""
    pairs = config.head_dim // 2
    _check_shape(tensor, (pairs,))
    divisors = dequantize(stored_tensor(tensor).read(0, pairs))
    if divisors.min() <= 0:
        raise damaged(tensor.path, f"{tensor.name!r} is not positive")
    return replace(config, rope_frequencies=tuple(np.divide(config.rope_frequencies, divisors).tolist()))


def _checkpoint(
    config: DecoderConfig, matched: Mapping[str, FileTensor], quant: str | None, interleaved: bool
) -> Checkpoint:
    tensors = {
        name: stored_tensor(tensor, quant, config.head_dim if interleaved and name.endswith(ROTATED) else 0)
        for name, tensor in matched.items()
    }
    paths = sorted(path.resolve() for path in {tensor.path for tensor in matched.values()})
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return Checkpoint(config, tensors, hashlib.sha256(repr((files, quant, config)).encode()).hexdigest()[:32])
