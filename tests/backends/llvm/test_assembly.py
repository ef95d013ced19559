"""Each target's real machine code, whether or not this CPU could run it."""

import re

import numpy as np
import pytest
import tiny_models

from tritspec.backends.codegen import jit
from tritspec.backends.codegen.call import Call
from tritspec.backends.codegen.targets import TARGETS
from tritspec.backends.contract import ModelPlan
from tritspec.backends.llvm.kernels import linear
from tritspec.backends.llvm.runtime.workers import emit_lead, emit_serve
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.weights import LAYOUTS
from tritspec.tools.formats.model import open_model

pytestmark = pytest.mark.slow  # it compiles past the cache

X86 = ("avx2", "avxvnni", "avx512")


def matmul(target, format):
    return jit.assembly(TARGETS[target], Call(linear._emit_linear, format=format))


@pytest.fixture(scope="module")
def step_calls(tmp_path_factory):
    path = tiny_models.write_folder(tmp_path_factory.mktemp("model"), "qwen3")
    (model,) = load_models(get_backend("llvm"), [ModelPlan(open_model(path).checkpoint, 8)])
    calls = [call for loop in model._program.loops for call in loop.calls]
    return {call.emitter.__name__: call for call in [*calls, Call(emit_lead), Call(emit_serve)]}


@pytest.mark.parametrize(
    ("target", "layout", "instruction"),
    [
        ("avx2", "q4_0", r"vpmaddubsw.*ymm"),
        ("avx2", "q6_k", r"vpmaddubsw.*ymm"),
        ("avx2", "q8_0", r"vpmaddwd.*ymm"),
        *(("avxvnni", layout, r"\{vex\}\s+vpdpbusd.*ymm") for layout in ("q4_0", "q4_k", "q8_0")),
        *(("avx512", layout, r"vpdpbusd.*zmm") for layout in ("q4_0", "q5_k", "q8_0")),
    ],
)
def test_products_use_the_intended_instruction_and_fuse_nothing(target, layout, instruction):
    text = matmul(target, LAYOUTS[layout])
    assert len(re.findall(instruction, text)) >= 160  # 8 quads, 2 vectors, and tiles of 1 + 2 + 3 + 4 rows
    assert "vfmadd" not in text
    assert ("zmm" in text) == (target == "avx512")


@pytest.mark.parametrize(("target", "register"), [("avx2", "ymm"), ("avxvnni", "ymm"), ("avx512", "zmm")])
def test_a_table_takes_one_byte_shuffle_for_each_vector_of_codes(target, register):
    text = matmul(target, LAYOUTS["mxfp4"])
    tiles = TARGETS[target].tile_rows
    assert len(re.findall(rf"vpshufb.*{register}", text)) == 8 * 2 * tiles  # 8 quads of 2 vectors


@pytest.mark.parametrize("target", X86)
def test_dense_products_multiply_and_then_add(target):
    text = matmul(target, np.dtype(np.float16))
    assert all(instruction in text for instruction in ("vcvtph2ps", "vmulps", "vaddps"))
    assert "vfmadd" not in text


@pytest.mark.parametrize("target", X86)
def test_a_step_is_vectorised_fuses_only_in_attention_and_calls_no_library(target, step_calls):
    register = "zmm" if target == "avx512" else "ymm"
    for name, call in step_calls.items():
        text = jit.assembly(TARGETS[target], call)
        assert ("vfmadd" in text) == (name == "_emit_attention"), name
        if name in ("_emit_attention", "_emit_rms_norm", "_emit_rope", "_emit_silu_gate"):
            assert re.search(rf"vmulps.*{register}", text), name
        # So a step cannot allocate. The pool's only calls are to the kernels and to yield the CPU.
        assert not re.findall(r"\$([A-Za-z_]\w+)|callq\s+(\w+)", text), name
        assert ("callq" in text) == (name in ("emit_lead", "emit_serve")), name


@pytest.mark.parametrize("layout", ["q4_0", "q8_0", "tq2_0"])
def test_prefetching_in_streams_spills_no_sum(layout):
    loops = [block for block in matmul("avx512", LAYOUTS[layout]).split("\n.LBB") if "vpdpbusd" in block]
    assert len(loops) == TARGETS["avx512"].tile_rows
    assert all("prefetcht0" in loop and not re.search(r"rsp.*zmm|zmm.*rsp", loop) for loop in loops)
