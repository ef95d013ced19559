"""The host's side of the `cuda` backend: what it copies, what it refuses, and why it may not run."""

import math
import sys

import numpy as np
import pytest
from cupy_stand_in import StandIn, needs_halves
from tiny_models import write_folder
from tiny_predictors import write_roberta

from tritspec import LLM, Diffuser, Error, SamplingParams
from tritspec.backends.codegen.call import BytePointer, Call, FloatPointer, Int
from tritspec.backends.codegen.vector import F32
from tritspec.backends.contract import ModelPlan
from tritspec.backends.cuda import kv
from tritspec.backends.cuda import model as cuda_model
from tritspec.backends.cuda.device import Device
from tritspec.backends.cuda.program import Program
from tritspec.backends.cuda.thread import Thread
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import tiny_model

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


def test_a_step_copies_only_its_rows_and_its_logits_and_replays_a_graph(cupy):
    model = load("cuda")
    for tokens in [1, 2], [3]:
        model.step(chain(tokens))
        model.cache.commit(0, range(len(tokens)))
    cupy.uploads, cupy.downloads, cupy.loaded, cupy.launches = [], [], [], []
    cupy.cuda.Stream = fail
    model.step(chain([4]))
    # The token, the RoPE table, its slot, the four slots that it sees after their bounds, and the wanted row.
    assert cupy.uploads == [4, 4 * model.config.head_dim, 4, 4 * (2 + 4), 4]
    assert (cupy.downloads, cupy.loaded) == ([4 * model.config.vocabulary], [])
    assert len(cupy.launches) == 11 * model.config.layers + 5


def test_a_graph_is_made_again_once_it_is_dropped_or_its_memory_moves(cupy, monkeypatch):
    monkeypatch.setattr(cuda_model, "MOST_GRAPHS", 2)
    models = load("cuda"), load("numpy")
    for rows in 1, 20, 1, 2, 3, 20, 1:  # the first step of 20 rows outgrows the arena
        assert_same_bits(*(each.step(chain(range(rows))).logits for each in models))
        assert len(models[0]._captured) <= 2
        for each in models:
            each.cache.rollback(0)


def test_the_cache_keeps_its_rows_as_it_grows_and_when_it_cannot(cupy, monkeypatch):
    monkeypatch.setattr(kv, "FIRST_SLOTS", 2)
    models = model, _ = load("cuda"), load("numpy")
    for tokens in [1], [2], [3], [4], [5, 6, 7, 8]:
        cupy.arrays_left = 3  # so the first layer's pool moves, and the second's cannot
        with pytest.raises(Error, match="the GPU's memory is full; use a smaller"):
            model.step(chain(range(9)))
        cupy.arrays_left = math.inf
        assert_same_bits(*(each.step(chain(tokens)).logits for each in models))
        for each in models:
            each.cache.commit(0, range(len(tokens)))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def test_bad_arguments_reach_no_kernel(cupy):
    with pytest.raises(Error, match="from 0 to 2, not 3"):
        get_backend("cuda").kernels["embed"](ones(3, 4), np.int32([3]))
    assert not cupy.loaded


@pytest.mark.parametrize("family", ["qwen35", "qwen3_moe", "gemma4"])
def test_a_family_that_it_has_no_kernels_for_is_refused_by_name(cupy, family):
    with pytest.raises(Error, match=f"backend cuda does not support {family}, which this model needs"):
        load_models(get_backend("cuda"), [tiny_model(family).plan])
    assert not cupy.uploads


def test_it_is_never_the_default(cupy):
    assert get_backend().name.startswith("llvm")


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


def run(cupy, emitter, *arguments, blocks=1, size=2):
    device, program = Device(cupy), Program()
    out = program.empty((size,))
    program.launch(Call(emitter, *arguments, out), blocks, threads=32)
    program.run(device)
    return device.download(out.array)


def _emit_copy(k: Thread, source: BytePointer, offset: Int, out: FloatPointer):
    out[k.item] = (source + offset).cast(F32)[k.item]


@pytest.mark.parametrize(("offset", "blocks"), [(-4, 1), (1, 1), (12, 2), (0, 3)])
def test_the_stand_in_notices_a_stray_access(cupy, offset, blocks):
    source = cupy.empty((16,), np.uint8)
    run(cupy, _emit_copy, source, 8, blocks=2)
    with pytest.raises(AssertionError, match="unaligned, or outside"):
        run(cupy, _emit_copy, source, offset, blocks=blocks)


def _emit_reverse(k: Thread, waiting: Int, out: FloatPointer):
    table = k.shared(F32, k.threads)
    table[k.thread] = k.thread.to(F32)
    with k.when(k.thread < waiting):
        k.barrier()
    out[k.thread] = table[k.thread ^ 31]


def test_the_stand_in_notices_a_barrier_that_some_threads_miss_or_all(cupy):
    backwards = list(range(32))[::-1]
    assert run(cupy, _emit_reverse, 32, size=32).tolist() == backwards
    assert run(cupy, _emit_reverse, 0, size=32).tolist() != backwards
    with pytest.raises(AssertionError, match="missed a barrier"):
        run(cupy, _emit_reverse, 16, size=32)
