"""The SIMD kernels of PACK-1 and PACK-2."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvm_targets import EVERY_TARGET, target_name

from tritspec import Error
from tritspec.backends.codegen import jit
from tritspec.backends.codegen.call import Call
from tritspec.backends.codegen.targets import TARGETS
from tritspec.backends.llvm.backend import backend_for
from tritspec.backends.llvm.kernels import trits
from tritspec.backends.registry import get_backend
from tritspec.refimpl.operations import REFERENCE

PACKINGS = ["trits", "base3"]
every_target = pytest.mark.parametrize("target", EVERY_TARGET, ids=target_name)


def random_trits(*shape):
    return np.random.default_rng(0).integers(-1, 2, shape, dtype=np.int8)


@every_target
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_width_and_shape_gives_the_references_result(target, packing):
    kernels = backend_for(target).kernels
    samples = [random_trits(width) for width in range(170)]
    samples += [random_trits(2, 3, 577), random_trits(0, 7), random_trits(3, 0), random_trits(80, 50).T]
    for sample in samples:
        packed = kernels[f"pack_{packing}"](sample)
        np.testing.assert_array_equal(packed, REFERENCE[f"pack_{packing}"](sample), strict=True)
        unpacked = kernels[f"unpack_{packing}"](packed, sample.shape[-1])
        np.testing.assert_array_equal(unpacked, sample, strict=True)


@every_target
def test_every_byte_unpacks_in_every_lane(target):
    packed = np.arange(243, dtype=np.uint8).repeat(16)
    unpacked = backend_for(target).kernels["unpack_base3"](packed, 5 * len(packed))
    np.testing.assert_array_equal(unpacked, REFERENCE["unpack_base3"](packed, 5 * len(packed)))


@every_target
@pytest.mark.parametrize(
    ("kernel", "dtype", "value", "count", "message"),
    [
        ("pack_trits", np.int8, 2, (), "2 is no trit"),
        ("pack_trits", np.int8, -2, (), "-2 is no trit"),
        ("pack_base3", np.int8, 127, (), "127 is no trit"),
        ("pack_base3", np.int8, -128, (), "-128 is no trit"),
        ("unpack_trits", np.uint32, 0b11 << 30, (1,), "the code 11 is no trit"),
        ("unpack_base3", np.uint8, 243, (1,), "the byte 243 is not five trits"),
    ],
)
def test_an_invalid_value_is_found_in_any_place(target, kernel, dtype, value, count, message):
    run = backend_for(target).kernels[kernel]
    for place in range(99):
        array = np.zeros(99, dtype)
        array[place] = value
        with pytest.raises(Error, match=message):
            run(array, *count)


def test_several_threads_may_call_at_once():
    kernels = get_backend("llvm").kernels
    samples = [random_trits(64, 1000 + width) for width in range(16)]

    def round_trip(sample):
        return kernels["unpack_base3"](kernels["pack_base3"](sample), sample.shape[1])

    with ThreadPoolExecutor(4) as threads:
        assert all(map(np.array_equal, threads.map(round_trip, samples), samples))


@pytest.mark.parametrize(
    ("emitter", "x86", "arm"),
    [
        (trits._emit_pack_trits, "vpmaxub", "umax"),
        (trits._emit_unpack_trits, "vpmovzxbd", "umax"),
        (trits._emit_pack_base3, "vpshufb", "tbl"),
        (trits._emit_unpack_base3, "vpmullw", "tbl"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_the_kernels_use_vector_instructions(target, emitter, x86, arm):
    used = re.findall(r"^\t([a-z]\w*)", jit.assembly(TARGETS[target], Call(emitter)), re.MULTILINE)
    assert (arm if target == "neon" else x86) in used
