"""Build examples/c_backend, install it with no network, check it, and chart it beside our own kernels."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tritspec.backends.registry import get_backend

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "c_backend"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    shutil.copytree(EXAMPLE, folder / "source")
    # pytest-benchmark times nothing if it believes that it is one of xdist's workers.
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    environment["PYTHONPATH"] = str(folder / "site")

    def run(*arguments):
        command = [sys.executable, "-P", "-m", *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run("pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", "./source")
    return run


@pytest.mark.parametrize("contract", ["quantize_inputs", "linear-q4_0"])
def test_its_kernels_pass_at_the_default_effort(run, contract):
    report = json.loads(run("tritspec", "conform", "c", "--only", f"*/{contract}", "--json"))
    assert [check["status"] for check in report["checks"]] == ["pass"] * 4


def test_the_whole_kit_passes_what_it_computes_and_not_what_it_hands_back(run):
    report = json.loads(run("tritspec", "conform", "c", "--examples", 3, "--json"))
    statuses = {check["check"]: check["status"] for check in report["checks"]}
    assert {statuses[name] for name in ("large/linear-q8_0", "model/llama", "tree/verify")} == {"pass"}
    assert {statuses[name] for name in ("large/linear-q4_k", "vector/add", "machine/kv")} == {"unsupported"}


def test_it_shares_a_chart_with_ours(run, tmp_path):
    options = "--kernels", "--backend", "c", "--backend", "llvm", "--plot", tmp_path / "chart.svg", "--json"
    histogram = f"--benchmark-histogram={tmp_path / 'histogram'}"
    output = run("tritspec", "bench", *options, "--", "-k", "small and linear-q4_0", histogram)
    names = {"c", get_backend("llvm").name}
    assert {row["backend"] for row in json.loads(output)["kernels"]} == names
    chart = (tmp_path / "chart.svg").read_text("utf-8")
    assert all(f"<!-- {name} -->" in chart for name in names)
    assert list(tmp_path.glob("histogram*.svg"))
