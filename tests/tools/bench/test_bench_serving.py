"""The server's benchmarks run, and report a figure for each side."""

import re
from types import SimpleNamespace

import pytest

from tritspec import Error
from tritspec.tools.bench import serving

pytestmark = pytest.mark.slow
pytest.importorskip("fastapi")


@pytest.mark.parametrize(
    ("command", "options", "unit", "figures"),
    [
        (serving.overhead, {"rounds": 1}, "tok/s", 2),
        (serving.memory, {"requests": 20}, "MB", 10),
    ],
)
def test_a_benchmark_reports(tiny, capsys, monkeypatch, command, options, unit, figures):
    monkeypatch.setenv("TRITSPEC_THREADS", "1")
    command(str(tiny), **options)
    assert len(re.findall(rf"[1-9]\d*\.\d {unit}", capsys.readouterr().out)) == figures


def test_several_clients_are_timed_only_while_all_of_them_decode():
    def stream(text, **fields):
        times = {"early": [0, 0.1, 0.2, 1, 2, 3], "late": [1, 2, 2, 3, 3.1, 3.2]}[text]
        return [(at, {"choices": [{"logprobs": {"content": ["a token"]}}]}) for at in times]

    assert serving._several_clients(SimpleNamespace(stream=stream), 6, ["early", "late"]) == (2 + 3) / 2


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(Error, match="no model at"):
        serving.memory("/no/model")
