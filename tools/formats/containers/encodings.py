"""The number formats of model files: plain floats, and ggml's blocks, which decode to planes without loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.checkpoint import Format
from ....refimpl.errors import Error
from ....refimpl.packing import Raw
from ....refimpl.weights import LAYOUTS, Layout, LowBit, Matrix, Plane

Blocks = NDArray[np.void]  # [rows, blocks in a row], with the fields of one of the dtypes below


@dataclass(frozen=True)
class Encoding:
    numbers: Layout | str  # a float type goes by name until it is needed; "uint8" is packed codes
    block_weights: int
    block_bytes: int
    decode: Callable[[Raw], Matrix]  # from [rows, bytes in a row]
    trailer: int = 0  # bytes after the last block

    @property
    def is_dense(self) -> bool:
        return isinstance(self.numbers, str) and self.numbers != "uint8"

    @property
    def format(self) -> Format:
        return _float_type(self.numbers) if isinstance(self.numbers, str) else self.numbers


def _float_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # It registers the name, and takes most of a second: too long for a start from cached weights.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def _floats(name: str, size: int) -> Encoding:
    return Encoding(name, 1, size, lambda raw: raw.view(_float_type(name)))


def _round_doubles(raw: Raw) -> Matrix:
    with np.errstate(over="ignore"):  # the reader refuses an infinity
        return raw.view(np.float64).astype(np.float32)


def _blocks(name: str, codes: Callable[[Blocks], Raw], **fields: str) -> Encoding:
    """`fields` are a block's parts in file order, and `codes` unpacks them as they are stored."""
    layout, block = LAYOUTS[name], np.dtype(list(fields.items()))

    def decode(raw: Raw) -> LowBit:
        blocks = raw.view(block)
        stored = codes(blocks)
        # Only Q8_0 stores signed codes. The subtraction wraps, which is right once viewed as int8.
        parts = {"codes": stored if layout.bits == 8 else stored - np.uint8(layout.zero)}
        if "sub_scales" in fields:
            parts["sub_scales"] = blocks["sub_scales"]
        if "sixes" in fields:
            parts["sub_scales"], parts["sub_offsets"] = _six_bit_pairs(blocks["sixes"])
        plane: dict[str, Any] = {key: _by_row(part).view(np.int8) for key, part in parts.items()}
        if "offset" in fields:
            plane["offset_scales"] = _by_row(blocks["offset"])
        if "minimum" in fields:
            plane["offset_scales"] = -blocks["minimum"]
        return LowBit(layout, (Plane(scales=_by_row(blocks["scale"]), **plane),))

    return Encoding(layout, layout.group, block.itemsize, decode)


def _by_row(part: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(part).reshape(len(part), -1)


def _unpack(packed: Raw, bits: int, run: int) -> Raw:
    """Each `run` bytes hold 8 / bits runs of values, the first run in the lowest bits: [rows, values]."""
    words = _by_row(packed).view(np.uint64)  # shift and mask eight bytes at once
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    whole_run = np.dtype((np.void, run))  # and move a run as one item
    runs = [(words >> np.uint64(shift) & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(runs, axis=-1).reshape(len(packed), -1).view(np.uint8)


def _six_bit_pairs(packed: Raw) -> tuple[Raw, Raw]:
    """A K-quant's eight sub-scales and eight sub-offsets, from 12 bytes.

    The first four of each have a byte. The last four have a nibble, and the top two bits of those bytes.
    """
    scales, offsets, nibbles = np.split(packed, 3, axis=-1)
    return (
        np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=-1),
        np.concatenate([offsets & 63, nibbles >> 4 | offsets >> 6 << 4], axis=-1),
    )


def _q8(blocks: Blocks) -> Raw:
    return np.asarray(blocks["low"])


def _q4(blocks: Blocks) -> Raw:
    return _unpack(blocks["low"], bits=4, run=16)


def _q5(blocks: Blocks) -> Raw:
    return _q4(blocks) | np.unpackbits(_by_row(blocks["high"]), axis=-1, bitorder="little") * np.uint8(16)


def _q4_k(blocks: Blocks) -> Raw:
    return _unpack(blocks["low"], bits=4, run=32)


def _q5_k(blocks: Blocks) -> Raw:
    return _q4_k(blocks) | _unpack(blocks["high"], bits=1, run=32) * np.uint8(16)


def _q6_k(blocks: Blocks) -> Raw:
    return _unpack(blocks["low"], bits=4, run=64) | _unpack(blocks["high"], bits=2, run=32) * np.uint8(16)


def _tq2(blocks: Blocks) -> Raw:
    stored = _unpack(blocks["low"], bits=2, run=32)
    if stored.max(initial=0) > 2:
        raise Error("it holds the code 3, which is no trit")
    return stored


def _tq1(blocks: Blocks) -> Raw:
    """A byte is a fraction of 256 with five digits in base 3. Multiplying by 3 brings each to the top."""
    digits = [
        blocks[field] * np.uint8(3**place)
        for field, places in (("first", 5), ("second", 5), ("last", 4))
        for place in range(places)
    ]
    fractions = np.concatenate(digits, axis=-1)
    return (fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)


def _q2(blocks: Blocks) -> Raw:
    return np.stack([blocks["low"] >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1)


def _q1(blocks: Blocks) -> Raw:
    return np.unpackbits(_by_row(blocks["low"]), axis=-1, bitorder="little") * np.uint8(2)


# An `offset` is added to a weight, and a `minimum` is subtracted.
ENCODINGS = {
    "F64": Encoding("float32", 1, 8, _round_doubles),
    "F32": _floats("float32", 4),
    "F16": _floats("float16", 2),
    "BF16": _floats("bfloat16", 2),
    "Q8_0": _blocks("q8_0", _q8, scale="f2", low="32u1"),
    "Q4_0": _blocks("q4_0", _q4, scale="f2", low="16u1"),
    "Q4_1": _blocks("q4_1", _q4, scale="f2", offset="f2", low="16u1"),
    "Q5_0": _blocks("q5_0", _q5, scale="f2", high="4u1", low="16u1"),
    "Q5_1": _blocks("q5_1", _q5, scale="f2", offset="f2", high="4u1", low="16u1"),
    "Q4_K": _blocks("q4_k", _q4_k, scale="f2", minimum="f2", sixes="12u1", low="128u1"),
    "Q5_K": _blocks("q5_k", _q5_k, scale="f2", minimum="f2", sixes="12u1", high="32u1", low="128u1"),
    "Q6_K": _blocks("q6_k", _q6_k, low="128u1", high="64u1", sub_scales="16u1", scale="f2"),
    "TQ1_0": _blocks("tq2_0", _tq1, first="32u1", second="16u1", last="4u1", scale="f2"),
    "TQ2_0": _blocks("tq2_0", _tq2, low="64u1", scale="f2"),
    "Q1_0": _blocks("q1_0", _q1, scale="f2", low="16u1"),
    "Q2_0": _blocks("q2_0", _q2, scale="f2", low="16u1"),
    "PQ2_0": _blocks("q2_0_g128", _q2, scale="f2", low="32u1"),
    # These two mean something only as a whole, with their scales: see bitnet.py and quantized.py.
    "I2_S": Encoding("uint8", 4, 1, np.asarray, trailer=32),
    "F8_E4M3": Encoding("uint8", 1, 1, np.asarray),  # it needs the scales that `float8.py` finds
    "U8": Encoding("uint8", 1, 1, np.asarray),
}
