"""The host's side of the `cuda` backend: what it copies, what it refuses, and why it may not run."""

import sys

import numpy as np
import pytest
from cupy_stand_in import StandIn, needs_halves
from tiny_models import write_folder, write_gguf
from tiny_predictors import write_roberta

from tritspec import LLM, Diffuser, Error, SamplingParams
from tritspec.backends.codegen.call import BytePointer, Call, FloatPointer, Int
from tritspec.backends.codegen.vector import F32
from tritspec.backends.contract import ModelPlan
from tritspec.backends.cuda import kv
from tritspec.backends.cuda.device import Device
from tritspec.backends.cuda.thread import Thread
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import tiny_model
from tritspec.tools.formats.model import open_model

pytestmark = needs_halves


@pytest.fixture
def cupy(monkeypatch):
    return StandIn().install(monkeypatch)


def load(name):
    return load_models(get_backend(name), [ModelPlan(tiny_model("llama").checkpoint, context=64)])[0]


def test_a_model_generates_the_references_tokens_with_drafts(cupy, tmp_path):
    folder, params = write_folder(tmp_path / "model"), SamplingParams(max_tokens=12, ignore_eos=True)
    prompt = [5, 6, 7, 8] * 3
    expected = LLM(folder, backend="numpy", draft="none").generate(prompt, params).tokens
    assert LLM(folder, backend="cuda", draft="ngram").generate(prompt, params).tokens == expected
    assert cupy.loaded


@pytest.mark.parametrize("where", [{"backend": "cuda"}, {"backend": "numpy", "sparse_backend": "cuda"}])
def test_either_path_of_diffusion_gives_the_references_tokens(cupy, tmp_path, where):
    text, settings = "a<mask>b<mask><mask>", {"steps": 2, "revisions": 1, "temperature": 1, "seed": 1}
    expected = Diffuser(write_roberta(tmp_path), backend="numpy").fill(text, **settings)
    assert Diffuser(tmp_path, **where).fill(text, **settings).tokens == expected.tokens
    assert expected.stats.revised
    assert cupy.loaded


def test_a_step_copies_only_its_rows_and_its_logits(cupy):
    model = load("cuda")
    model.step(chain([1, 2, 3]))
    model.cache.commit(0, range(3))
    cupy.uploads, cupy.downloads, cupy.loaded = [], [], []
    model.step(chain([4]))
    # The token, the RoPE table, its slot, the four slots that it sees and their count, and the wanted row.
    assert cupy.uploads == [4, 4 * model.config.head_dim, 4, 4 * 4, 4, 4]
    assert (cupy.downloads, cupy.loaded) == ([4 * model.config.vocabulary], [])


def test_the_cache_keeps_its_rows_as_it_grows_and_when_it_cannot(cupy, monkeypatch):
    monkeypatch.setattr(kv, "FIRST_SLOTS", 2)
    models = model, _ = load("cuda"), load("numpy")
    for tokens in [1, 2], [3], [4, 5, 6, 7, 8]:
        cupy.largest_array = 2 * model.config.kv_heads * model.config.head_dim * model.cache.length(0) + 64
        with pytest.raises(Error, match="the GPU's memory is full; use a smaller"):
            model.step(chain(tokens))
        cupy.largest_array = 2**30
        assert_same_bits(*(each.step(chain(tokens)).logits for each in models))
        for each in models:
            each.cache.commit(0, range(len(tokens)))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def test_bad_arguments_reach_no_kernel(cupy):
    with pytest.raises(Error, match="from 0 to 2, not 3"):
        get_backend("cuda").kernels["embed"](ones(3, 4), np.int32([3]))
    assert not cupy.loaded


def test_it_is_never_the_default(cupy):
    assert get_backend().name.startswith("llvm")


def test_a_code_table_is_refused_by_name(cupy, tmp_path):
    checkpoint = open_model(write_gguf(tmp_path / "m.gguf", kind="MXFP4")).checkpoint
    backend = get_backend("cuda")
    with pytest.raises(Error, match="cuda does not support table, which this model needs"):
        load_models(backend, [ModelPlan(checkpoint, context=8)])
    with pytest.raises(Error, match="cuda does not support table, which this matrix needs"):
        backend.kernels["linear"](ones(1, 64), checkpoint.tensors["0.up"].read(0, 2))


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(Error, match=r"cannot run here: CuPy is not installed; install tritspec\[cuda12\]"):
        get_backend("cuda")


def test_with_a_broken_cupy(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text(r"raise ImportError('a page\nof advice') from OSError('no\nlibcudart')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(Error, match=r"CuPy did not load \(no libcudart\); install"):
        get_backend("cuda")


def fail(*arguments, **keywords):
    raise RuntimeError("cudaErrorNoDevice")  # the base of CuPy's runtime and driver errors


def test_without_a_gpu(cupy):
    cupy.cuda.Device = fail
    with pytest.raises(Error, match=r"CuPy finds no GPU \(cudaErrorNoDevice\); check NVIDIA's driver"):
        get_backend("cuda")


def test_with_a_gpu_that_has_no_dp4a(monkeypatch):
    StandIn(capability="60").install(monkeypatch)
    with pytest.raises(Error, match=r"compute capability 6\.0; use one with 6\.1"):
        get_backend("cuda")


def test_with_a_driver_that_refuses_the_ptx(cupy):
    cupy.RawModule = fail
    with pytest.raises(Error, match="a CUDA kernel did not load"):
        get_backend("cuda").kernels["hadamard"](ones(1, 64))


def _emit_copy(k: Thread, source: BytePointer, offset: Int, out: FloatPointer):
    out[k.item] = (source + offset).cast(F32)[k.item]


@pytest.mark.parametrize(("offset", "items"), [(-4, 1), (1, 1), (12, 2), (0, 3)])
def test_the_stand_in_notices_a_stray_access(cupy, offset, items):
    device = Device(cupy)
    source, out = device.empty((16,), np.uint8), device.empty((2,))
    device.run(Call(_emit_copy, source, 8, out), 2)
    with pytest.raises(AssertionError, match="unaligned, or outside"):
        device.run(Call(_emit_copy, source, offset, out), items)
