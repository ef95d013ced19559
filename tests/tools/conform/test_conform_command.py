import json
import shlex
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tritspec import Error
from tritspec.tools.cli import app
from tritspec.tools.conform.vectors import read_vector


@pytest.fixture(autouse=True)
def faulty_backends(tmp_path, monkeypatch):
    (package := tmp_path / "faulty-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    entries = [f"{name} = faulty_backends:{name}" for name in ("mixed", "unavailable", "dying")]
    (package / "entry_points.txt").write_text("\n".join(["[tritspec.backends]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def conform(*arguments):
    return CliRunner().invoke(app, ["conform", *map(str, arguments)], catch_exceptions=False)


def test_the_run_goes_on_after_a_failure_an_exception_a_crash_and_a_hang():
    result = conform("mixed", "--only", "vector/*", "--timeout", 1, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert {clause: row["status"] for clause, row in report["clauses"].items() if row["run"]} == {
        "LINEAR-3": "fail",
        "ROPE-4": "crash",
        "MLP-1": "hang",
        "HADAMARD-1": "fail",
        "SAMPLE-1": "pass",
    }
    assert report["clauses"]["LINEAR-1"] == {"status": "unsupported", "passed": 0, "run": 0}

    checks = {each["check"].removeprefix("vector/"): each for each in report["checks"]}
    assert checks["rope"]["message"].startswith("the process died: Terminated")
    assert checks["rope"]["input"].startswith("x: float32 [5, 68] = ")
    assert checks["silu_gate"]["message"] == "no answer in 1 s"
    assert "ZeroDivisionError" in checks["hadamard"]["message"]
    assert "faulty_backends.py, line" in checks["hadamard"]["message"]


def test_a_failure_gives_the_shrunken_input_and_a_command_that_replays_it(capfd):
    result = conform("mixed", "--only", "*/add")
    heading, difference, x, _, replay, *rest = result.stdout.splitlines()
    assert (result.exit_code, heading) == (1, "contract/add (LINEAR-3): fail")
    assert difference.startswith("  LINEAR-3: element [0, 2] is 7.0 (0x40e00000), not ")
    assert x.startswith("  x: float32 [1, 3] = ")
    assert "vector/add: fail too" in rest
    assert rest[-1] == "Backend mixed fails 3 of 3 checks."
    assert capfd.readouterr().out == ""

    _, _, _, *arguments = shlex.split(replay)
    again = conform(*arguments)
    assert (again.exit_code, again.stdout.splitlines()[1]) == (1, difference)
    assert read_vector(Path(arguments[-1])).arguments[0].shape == (1, 3)


def test_a_state_machines_failure_gives_its_steps():
    output = conform("mixed", "--only", "machine/*", "--no-shrink").stdout
    assert "state.open(" in output
    assert "Replay: tritspec conform mixed --only machine/ngram --examples 50" in output


def test_the_default_backend_passes_the_tiny_models():
    result = conform("--only", "model/*")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split() == ["DECODER-1", "pass", "5/5"]


def test_a_backend_that_registers_nothing_does_not_pass():
    result = conform("numpy")
    assert result.exit_code == 1
    assert result.stdout.endswith(
        "Backend numpy does not pass: it registers nothing that these checks test.\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unavailable"], "^backend unavailable needs a quantum computer$"),
        (["dying"], r"did not load \(the process died: exit status 3\)"),
        (["--only", "linear"], "no check matches 'linear'"),
        (["--replay", "missing"], "cannot read missing"),
        (["--replay", __file__], "is not a kernel's vector"),
        (["--replay", "any", "--only", "*"], "leave out --only"),
    ],
)
def test_a_mistake_is_an_error(arguments, message):
    with pytest.raises(Error, match=message):
        conform(*arguments)
