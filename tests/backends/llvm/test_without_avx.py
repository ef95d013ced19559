"""Python itself on an emulated x86 CPU from before AVX, so that the choice of target is a real one."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
        reason="needs an x86 Python and Debian's qemu-user",
    ),
]

SCRIPT = """
from tritspec import Error
from tritspec.backends.registry import get_backend
from tritspec.tools.conform.models import check_model, tiny_model

print(get_backend().name)
check_model(get_backend(), tiny_model("llama"), threads=2)
try:
    get_backend("llvm:avx2")
except Error as reason:
    print(reason)
"""


def test_it_gets_portable_code_and_the_golden_bits(tmp_path):
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", SCRIPT]
    environment = os.environ | {"TRITSPEC_CACHE": str(tmp_path)}
    environment.pop("OPENBLAS_CORETYPE", None)  # a host's choice for its own CPU
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "llvm:portable",
        "backend llvm:avx2 cannot run here: this CPU lacks avx2, fma, f16c",
    ]
