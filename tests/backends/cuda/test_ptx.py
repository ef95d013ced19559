"""What the GPU itself would be given."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec.backends import cuda
from tritspec.backends.cuda import device, thread
from tritspec.backends.registry import get_backend
from tritspec.tools.conform.suite import CHECKS, run_check

pytestmark = needs_halves

IN_THE_WHEEL = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin")
PTXAS = shutil.which("ptxas", path=IN_THE_WHEEL) or shutil.which("ptxas")

# The driver may fuse an addition or a multiplication that does not name its rounding.
INEXACT = re.compile(
    r"\S*\.(?:ftz|approx|full|sat)\b\S*|\b(?:fma|mad)\S*\.f\d\d\S*|\b(?:add|sub|mul|div|sqrt|rcp)\.f\d\d\S*"
)


@pytest.fixture(scope="module")
def kernels():
    """The PTX of every kernel that the golden vectors and the tiny models launch, by emitter."""
    built = {}

    def build(emitter, constants):
        built[emitter.__name__, constants] = module = thread.build(emitter, constants)
        return module

    with pytest.MonkeyPatch.context() as monkeypatch:
        StandIn().install(monkeypatch)
        monkeypatch.setattr(device, "build", build)
        backend = get_backend("cuda")
        for check in CHECKS:
            if check.stage in ("vector", "model") and check.subject not in ("top_k", "sample"):
                run_check(backend, check)
        return {key: device.ptx(module) for key, module in built.items()}


def test_no_emitter_is_left_out(kernels):
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert {name for name, _ in kernels} == {"_emit_embed", *re.findall(r"def (_emit_\w+)", source)}


def test_no_kernel_flushes_fuses_or_approximates(kernels):
    assert {key: found for key, ptx in kernels.items() if (found := INEXACT.findall(ptx))} == {}


@pytest.mark.parametrize(
    "instruction", ["mul.rn.ftz.f32", "fma.rn.f32", "add.f32", "mul.f32", "div.full.f32", "sqrt.approx.f32"]
)
def test_those_would_be_noticed(instruction):
    assert INEXACT.findall(f"\t{instruction} \t%r3, %r1, %r2;") == [instruction]


def test_no_kernel_calls_a_library_or_keeps_variables_in_memory(kernels):
    assert [key for key, ptx in kernels.items() if re.search(r"\.extern|\.local|\bcall\b", ptx)] == []


def test_integer_products_use_dp4a(kernels):
    products = [ptx for (name, _), ptx in kernels.items() if name == "_emit_low_bit"]
    assert all(ptx.count("dp4a.s32.s32") >= 8 for ptx in products)


@pytest.mark.slow
@pytest.mark.skipif(not PTXAS, reason="needs ptxas, from the wheel nvidia-cuda-nvcc-cu12")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_ptxas_assembles_every_kernel_without_spills(kernels, architecture, tmp_path):
    source = tmp_path / "kernel.ptx"
    for key, ptx in kernels.items():
        source.write_text(ptx)
        strict = "--warn-on-spills", "--warning-as-error"
        command = [PTXAS, "-arch", architecture, *strict, "-o", tmp_path / "kernel.cubin", source]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, f"{key}: {result.stderr}"
