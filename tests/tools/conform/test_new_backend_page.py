"""Build the package of docs/new-backend.md, install it with no network, and run the page's commands."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tritspec import LLM, SamplingParams

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[3] / "docs" / "new-backend.md").read_text("utf-8")
FILES = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
CONFORM, PYTEST, BENCH, GENERATE = re.findall(r"```sh\n(.*?)\n```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")
    return folder


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def run(command, *more):
        arguments = [sys.executable, "-P", "-m", *shlex.split(command), *more]  # -P: only what is installed
        # pytest-benchmark times nothing if it believes that it is one of xdist's workers.
        environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
        environment["PYTHONPATH"] = path
        result = subprocess.run(arguments, cwd=source, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(
        "pip install --no-deps --no-build-isolation --no-index --disable-pip-version-check --target",
        site,
        ".",
    )
    return run


def test_it_conforms(run):
    output = run(CONFORM, "--examples", "5")
    passed = set(re.findall(r"^(\S+) +pass ", output, re.MULTILINE))
    models = {clause for clause in passed if clause.startswith(("DECODER", "ENCODER"))}
    assert "DECODER-1" in models
    assert passed - models == {"SAMPLE-1", "BACKEND-2", "TREE-2"}
    assert re.search(r"Backend quick passes (\d+) of \1 checks.\n$", output)


def test_its_own_pytest_runs_the_kit(run):
    assert re.search(r"\b5 passed, 4 skipped", run(PYTEST, "-k", "registers or top_k or layer_norm"))


def test_its_kernel_is_timed_beside_the_reference_and_the_run_is_saved(run, source):
    output = run(BENCH.replace("full", "small"), "--benchmark-save=first")
    assert {"numpy", "quick"} <= set(re.findall(r"^small-top_k-2x256 +(\S+)", output, re.MULTILINE))

    [saved] = source.glob(".benchmarks/*/0001_first.json")
    ours = json.loads(saved.read_text("utf-8"))["benchmarks"][-1]
    figures, rate = ours["extra_info"], (2 * 256 * 4 + 2 * 8 * 4) / ours["stats"]["median"]
    assert (ours["group"], figures["backend"]) == ("small-top_k-2x256", "quick")
    assert figures["gb_per_second"] == pytest.approx(rate / 1e9)
    assert figures["bandwidth_share"] == pytest.approx(rate / figures["read_bandwidth"])


def test_a_model_runs_through_it(run, tiny):
    text = LLM(tiny, backend="numpy").chat(
        [{"role": "user", "content": "Name three rivers."}], SamplingParams(max_tokens=12)
    )
    assert json.loads(run(re.sub(r"-m \S+", "", GENERATE), "-m", tiny, "--json"))["tokens"] == list(
        text.tokens
    )
