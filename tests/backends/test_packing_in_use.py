"""Trits are unpacked by the kernels of the backend in use, or by the reference's if it has none."""

from collections import Counter

import numpy as np
import pytest
from tiny_ternary import write_bitnet, write_ternary_gguf

from tritspec import LLM
from tritspec.backends import registry
from tritspec.backends.contract import Backend
from tritspec.backends.llvm.kernels import trits
from tritspec.refimpl.operations import REFERENCE
from tritspec.tools.quantize.model import open_source, write_quantized

TOKENS = [5, 6, 7]


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of an outside backend that has the packing kernels and no others."""
    counts = Counter()

    def counted(name):
        def kernel(*arguments):
            counts[name] += 1
            return REFERENCE[name](*arguments)

        return kernel

    backend = Backend("packer", {name: counted(name) for name in REFERENCE if "pack" in name})
    monkeypatch.setattr(registry, "_outside_backend", lambda name: backend)
    return counts


@pytest.fixture
def native_calls(monkeypatch, tmp_path):
    """Lists the SIMD kernels that run. The cache is empty, so that weights are converted."""
    monkeypatch.setenv("TRITSPEC_CACHE", str(tmp_path / "cache"))
    emitters = []
    convert = trits._convert

    def watched(target, emitter, *rest):
        emitters.append(emitter.__name__.removeprefix("_emit_"))
        convert(target, emitter, *rest)

    monkeypatch.setattr(trits, "_convert", watched)
    return emitters


def logits(model, backend, **options):
    with LLM(model, backend=backend, draft="none", threads=1, **options) as llm:
        return llm.logits(TOKENS)


def quantized(source, folder):
    write_quantized(open_source(str(source), "ternary2"), "ternary2", folder, [])
    return folder


@pytest.mark.parametrize(
    ("write", "kernel"),
    [
        (lambda tiny, path: write_bitnet(path), "unpack_trits"),
        (lambda tiny, path: write_ternary_gguf(path.with_suffix(".gguf"), "I2_S")[0], "unpack_trits"),
        (quantized, "unpack_base3"),
    ],
    ids=["bitnet", "i2_s", "quantized"],
)
def test_a_file_is_unpacked_by_the_backend_in_use(calls, tiny, tmp_path, write, kernel):
    model = write(tiny, tmp_path / "model")
    np.testing.assert_array_equal(logits(model, "packer"), logits(model, "numpy"))
    assert set(calls) == {kernel}


def test_llvm_packs_unpacks_and_repacks_with_its_own_kernels(native_calls, tiny, tmp_path):
    model = quantized(tiny, tmp_path / "model")
    assert set(native_calls) == {"pack_base3"}
    got = logits(model, "llvm", inputs="float")
    assert set(native_calls) == {"pack_base3", "unpack_base3", "pack_trits"}
    np.testing.assert_array_equal(got, logits(model, "numpy", inputs="float"))
