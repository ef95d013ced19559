import json
import shlex
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tritspec import Error
from tritspec.tools.cli import make_app
from tritspec.tools.conform.models import tiny_model_names
from tritspec.tools.conform.replay import read_replay
from tritspec.tools.conform.vector_file import read_values, write_values

pytestmark = pytest.mark.slow  # every run starts a process for the backend


@pytest.fixture(autouse=True)
def faulty_backends(tmp_path, monkeypatch):
    (package := tmp_path / "faulty-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    names = "mixed", "inexact", "stale", "forgetful", "unavailable", "dying"
    entries = [f"{name} = faulty_backends:{name}" for name in names]
    (package / "entry_points.txt").write_text("\n".join(["[tritspec.backends]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def report_of(*arguments):
    return json.loads(conform(*arguments, "--json").stdout)


def replayed(check):
    [again] = report_of(*shlex.split(check["replay"])[2:])["checks"]
    return again


def conform(*arguments):
    return CliRunner().invoke(make_app(), ["conform", *map(str, arguments)], catch_exceptions=False)


def test_the_run_goes_on_after_a_failure_a_wrong_type_a_crash_and_a_hang():
    result = conform("mixed", "--only", "vector/*", "--timeout", 1, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert {clause: row["status"] for clause, row in report["clauses"].items() if row["run"]} == {
        "LINEAR-3": "fail",
        "ROPE-4": "crash",
        "MLP-1": "hang",
        "HADAMARD-1": "fail",
        "MLP-2": "pass",
        "MLP-3": "fail",
    }
    assert report["clauses"]["LINEAR-1"] == {"status": "unsupported", "passed": 0, "run": 0}

    checks = {each["check"].removeprefix("vector/"): each for each in report["checks"]}
    assert checks["rope"]["message"].startswith("the process died: Terminated")
    assert checks["rope"]["input"].startswith("x: float32 [5, 68] = ")
    assert checks["silu_gate"]["message"] == "no answer in 1 s"
    assert checks["gelu"]["message"] == "MLP-3: got list, not a NumPy array"
    assert (checks["top_k"]["status"], checks["top_k"]["handed_back"]) == ("unsupported", 1)
    assert "ZeroDivisionError" in checks["hadamard"]["message"]
    assert "faulty_backends.py, line" in checks["hadamard"]["message"]


def test_a_failure_gives_the_shrunken_input_and_a_command_that_replays_it(capfd):
    result = conform("mixed", "--only", "*/add")
    heading, difference, sizes, x, _, replay, *rest = result.stdout.splitlines()
    assert (result.exit_code, heading) == (1, "contract/add (LINEAR-3): fail")
    assert difference.startswith("  LINEAR-3: element [0, 2] is 7.0 (0x40e00000), not ")
    assert difference.endswith("1 of 3 elements differ, in rows 0 and columns 2")
    assert sizes == "  It fails from rows = 1, columns = 3. It passes with columns = 2."
    assert x.startswith("  x: float32 [1, 3] = ")
    assert "vector/add: fail too" in rest
    assert rest[-1] == "Backend mixed fails 4 of 4 checks."
    assert capfd.readouterr().out == ""

    _, _, _, *arguments = shlex.split(replay)
    again = conform(*arguments)
    assert (again.exit_code, again.stdout.splitlines()[1]) == (1, difference)
    assert read_replay(Path(arguments[-1])).input.arguments[0].shape == (1, 3)


def test_a_failure_of_state_gives_its_calls_and_replays_from_a_file():
    [check] = report_of("forgetful", "--only", "machine/kv", "--no-shrink")["checks"]
    assert check["status"] == "fail"
    assert ": rollback(" in check["input"]
    assert replayed(check)["message"].splitlines()[0] == check["message"].splitlines()[0]
    assert report_of("llvm", "--replay", check["replay"].split()[-1])["passed"]


def test_a_failure_that_needs_earlier_calls_replays_with_them():
    [check] = report_of("stale", "--only", "contract/add")["checks"]
    assert "the kernel keeps state from earlier ones" in check["message"]
    assert replayed(check)["status"] == "fail"


def test_a_report_names_the_seed_that_repeats_it():
    def run(*seed):
        report = report_of("mixed", "--only", "contract/add", "--no-shrink", *seed)
        return report["seed"], report["checks"][0]["input"]

    seed, first = run()
    assert run("--seed", seed) == (seed, first)
    assert run("--seed", seed + 1)[1] != first


def test_an_inexact_kernel_is_measured_and_timed_and_does_not_conform():
    assert report_of("inexact", "--only", "large/rms_norm")["checks"][0]["status"] == "fail"
    report = report_of("inexact", "--only", "[lv]*/rms_norm", "--tolerance", 1000)
    assert not report["passed"]
    for check in report["checks"]:
        assert check["status"] == "inexact"
        assert check["ulps"] <= 1000
        assert min(check["timing"]["seconds"], check["timing"]["reference_seconds"]) > 0

    result = conform("inexact", "--only", "large/rms_norm", "--tolerance", 1000)
    assert result.exit_code == 1
    assert result.stdout.endswith("Backend inexact does not conform: it is inexact in 1 of 1 checks.\n")


def test_a_wrong_kernel_fails_under_a_tolerance_too():
    [check] = report_of("mixed", "--only", "large/add", "--tolerance", 1000)["checks"]
    assert check["status"] == "fail"
    assert "ULPs: over 1000" in check["message"]


def test_the_report_covers_the_five_components():
    report = report_of("llvm", "--only", "*/[knv][vge]*", "--examples", 3)
    assert list(report["components"]) == ["KV transactions", "n-gram thresholds", "draft trees"]
    assert report["passed"]
    report = report_of("llvm", "--only", "vector/*")
    assert list(report["components"]) == ["ternary packing", "widely-linear layers"]
    assert report["passed"]


def test_the_default_backend_passes_the_tiny_models_that_are_named():
    result = conform("--only", "model/l*")
    assert result.exit_code == 0
    count = sum(name.startswith("l") for name in tiny_model_names())
    assert result.stdout.endswith(f" passes {count} of {count} checks.\n")


@pytest.mark.parametrize("name", ["call", "script"])
def test_a_replay_file_of_version_2_opens_and_a_later_one_is_refused(name, tmp_path):
    sample = Path(__file__).with_name(f"{name}-2.replay")
    assert report_of("llvm", "--replay", sample)["passed"]
    write_values(tmp_path / "later", read_values(sample) | {"version": 3})
    with pytest.raises(Error, match="of version 3: upgrade tritspec"):
        conform("llvm", "--replay", tmp_path / "later")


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
