"""Match a GGUF file's tensors to the weights that the decoder names, as llama.cpp does."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...backends.checkpoint import Checkpoint, Progress, StoredTensor, no_progress
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.errors import Error
from ...refimpl.operations import REFERENCE, Kernels
from ...refimpl.weights import Layout, LowBit, Matrix, dequantize
from .bitnet import i2_s_matrix
from .checkpoint import GGUF, file_name, identified, is_projection, stored_biases
from .config import config_from_gguf
from .containers.inventory import Inventory
from .containers.tensors import FileTensor, damaged, read_floats
from .conversion import converted

INTERLEAVING = ("llama", "llada")  # the architectures whose converter puts each RoPE pair side by side
ROTATED = (".query", ".key", ".query_bias", ".key_bias")


def checkpoint_from_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: list[FileTensor],
    quant: str | None,
    *,
    progress: Progress = no_progress,
    kernels: Kernels = REFERENCE,
) -> Checkpoint:
    """Match the tensors. Matrices stay as they are stored, unless `quant` converts the dense ones."""
    embeddings = (tensor for tensor in tensors if tensor.name == file_name("embedding", GGUF))
    rows = next((math.prod(tensor.shape[:-1]) for tensor in embeddings), 1)  # if absent, `take` says so
    config = config_from_gguf(path, metadata, rows)
    files = Inventory(path, tensors, kernels)
    _split_fused(files, config)
    head_bias = ("head",) if files.find(file_name("head_bias", GGUF)) else ()
    config = replace(
        config,
        tied_head=not files.find(file_name("head", GGUF)),
        biases=stored_biases(files, config.layers, GGUF) + head_bias,
    )
    if files.find("rope_freqs.weight"):
        config = _slow_rope(config, files.take("rope_freqs.weight", (config.head_dim // 2,)))

    interleaved_head = config.head_dim if metadata["general.architecture"] in INTERLEAVING else 0
    matched: dict[str, FileTensor] = {}
    weights: dict[str, StoredTensor] = {}
    for name, shape in weight_shapes(config).items():
        if name.endswith("_bias") and not files.find(file_name(name, GGUF)):  # each layer's is optional
            weights[name] = _zeros(shape)
            continue
        matched[name] = files.take(file_name(name, GGUF), shape)
        if interleaved_head and name.endswith(ROTATED):
            matched[name] = replace(matched[name], interleaved_head=interleaved_head)
    scales = _take_scales(files, matched)
    files.refuse_leftovers()

    weights |= _decoded(files, matched, quant, progress)
    weights |= {name: _scaled(weights[name], scale) for name, scale in scales.items()}
    return identified(config, weights, tensors, progress, (interleaved_head,))


def _split_fused(files: Inventory, config: DecoderConfig) -> None:
    """Cut each `attn_qkv` tensor into the query's rows, the key's and the value's."""
    queries = config.heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    total = queries + 2 * keys
    bounds = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, total)}
    for layer in range(config.layers):
        for suffix, shape in {"weight": (total, config.width), "bias": (total,)}.items():
            if not files.find(name := f"blk.{layer}.attn_qkv.{suffix}"):
                continue
            fused = files.take(name, shape)
            if fused.kind == "I2_S":  # its blocks run across the rows
                raise Error(f"{fused} is fused and I2_S: convert the model with separate projections")
            for part, (start, stop) in bounds.items():
                files.add(f"blk.{layer}.attn_{part}.{suffix}", fused.rows(start, stop))


def _slow_rope(config: DecoderConfig, tensor: FileTensor) -> DecoderConfig:
    """GGUF holds Llama 3's scaling as a divisor for each frequency."""
    divisors = read_floats(tensor)
    if divisors.min() <= 0:
        raise damaged(tensor.path, f"{tensor.name!r:.100} is not positive")
    return replace(config, rope_frequencies=tuple(np.divide(config.rope_frequencies, divisors).tolist()))


def _take_scales(files: Inventory, matched: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    """Find the numbers that multiply whole matrices, which early BitNet files have."""
    names = {
        name: f"{tensor.name.removesuffix('weight')}scale"
        for name, tensor in matched.items()
        if is_projection(name) or name == "head"
    }
    return {name: files.take(scale, (1,)) for name, scale in names.items() if files.find(scale)}


def _decoded(
    files: Inventory, matched: Mapping[str, FileTensor], quant: str | None, progress: Progress
) -> dict[str, StoredTensor]:
    matrices = {name: tensor for name, tensor in matched.items() if len(tensor.shape) == 2}
    [(kind, _)] = Counter(tensor.kind for tensor in matrices.values()).most_common(1)
    has_dense = any(tensor.encoding.is_dense for tensor in matrices.values())
    if quant not in (None, "none", kind.lower()) and not has_dense:
        raise Error(f"{files.path} is already {kind}: leave out --quant, or convert an F16 file to {quant}")
    packed = {
        name: i2_s_matrix(tensor, files.kernels) for name, tensor in matrices.items() if tensor.kind == "I2_S"
    }
    others = {name: tensor for name, tensor in matched.items() if name not in packed}
    # bitnet.cpp's files keep a float16 head, which would be over half of the bytes of each step.
    return packed | converted(others, quant, "q8_0" if kind == "I2_S" else None, progress)


def _zeros(shape: tuple[int, ...]) -> StoredTensor:
    zeros = np.zeros(shape, np.float32)
    return StoredTensor(shape, zeros.dtype, lambda start, stop: zeros[start:stop])


def _scaled(matrix: StoredTensor, scale: FileTensor) -> StoredTensor:
    """Multiply a matrix by a number. Trits take it into float32 scales, and other matrices become dense."""
    layout = None
    if isinstance(matrix.format, Layout) and matrix.format.kind == "trit":
        layout = replace(matrix.format, scale_type="float32")

    def read(start: int, stop: int) -> Matrix:
        rows = matrix.read(start, stop)
        factor = read_floats(scale)
        if layout and isinstance(rows, LowBit):
            return LowBit(
                layout, tuple(replace(plane, scales=plane.scales * factor) for plane in rows.planes)
            )
        return dequantize(rows) * factor

    return StoredTensor(matrix.shape, layout or np.dtype(np.float32), read, matrix.whole)
