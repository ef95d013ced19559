import json
from collections import Counter

import numpy as np
import psutil
import pytest

from tritspec.backends.llvm.kernels import tiles
from tritspec.backends.llvm.runtime import program
from tritspec.refimpl.kv import chain
from tritspec.tools.bench.cores import contention, simulated
from tritspec.tools.bench.cores.costs import StepCosts, TimedModel
from tritspec.tools.bench.cores.simulator import Overheads, stage_seconds
from tritspec.tools.engine.loading import LoadOptions, load

FREE = Overheads(0, 0, 0)


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr("tritspec.tools.bench.harness.timing.SETTLE_SECONDS", 0)


@pytest.mark.parametrize(
    ("costs", "speeds", "overheads", "expected"),
    [
        ([1] * 8, [1] * 4, FREE, 2),
        ([1] * 9, [1] * 4, FREE, 3),
        ([5], [1] * 64, Overheads(2, 1, 1), 7),
        ([4, 4, 1, 1], [1, 1], FREE, 6),
        ([4, 4, 1, 1], [1, 1], Overheads(0, 1, 0.5), 7.5),
        ([4, 4, 1, 1], [1, 1], Overheads(0, 3, 0), 8),  # the owner gets there first
        ([1] * 8, [1, 1 / 3], FREE, 6),
        ([1, 1], [1, 0.1], FREE, 10),  # a part that has started cannot be stolen
    ],
)
def test_a_simulated_stage_takes_as_long_as_worked_by_hand(costs, speeds, overheads, expected):
    assert stage_seconds(costs, speeds, overheads) == pytest.approx(expected)


def test_python_and_barriers_do_not_shrink_with_more_cores():
    costs = StepCosts([np.ones(64), np.ones(1)], python=3)
    assert simulated.simulate(costs, [1] * 64, Overheads(0.5, 0, 0)) == 3 + 1.5 + 1.5


@pytest.mark.parametrize("rows", [1, 70])
def test_the_timed_parts_are_those_that_a_real_pool_of_that_size_runs(tiny, rows, monkeypatch):
    monkeypatch.setattr(tiles, "SHORTEST_SPLIT", 0)
    real = load(LoadOptions(tiny, threads=16, draft="none")).target
    real.step(chain([1] * rows))
    table, parts = real._program._table, Counter()
    for stage, loop in zip(np.cumsum(table[:, program.WAITS]), table, strict=True):
        parts[stage] += loop[program.STOP_PART] - loop[program.FIRST_PART]

    def timed_parts(threads):
        return [len(stage) for stage in TimedModel(real, threads).time_step([1] * rows).stages]

    assert timed_parts(16) == [count for count in parts.values() if count] != timed_parts(1)


def test_the_report_keeps_simulated_and_measured_figures_apart(tiny, capsys, monkeypatch):
    monkeypatch.setenv("TRITSPEC_THREADS", "2")
    monkeypatch.setattr("tritspec.tools.bench.cores.costs._RELAY_STAGES", 10)
    simulated.main(str(tiny), [8], depth=16, rounds=1)
    report = json.loads(capsys.readouterr().out)
    for work in report["decode"], report["prefill"]:
        assert (list(work["simulated"]), list(work["measured"])) == (["2", "8"], ["2"])
        eight = work["simulated"]["8"]
        assert eight["with_slow_barriers"] < eight["speedup"] < 8 / eight["work_over_one_thread"]


def test_contention_is_set_against_the_fair_share_and_leaves_no_neighbour_behind(tiny, capsys, monkeypatch):
    monkeypatch.setattr(contention, "usable_cpus", lambda: {0, 1})
    before = set(psutil.Process().children())
    contention.main(str(tiny), depth=8, seconds=0, rounds=1)
    decode = json.loads(capsys.readouterr().out)["decode"]
    shares = [figures["rate"] / decode["alone"]["rate"] / figures["kept"] for figures in decode.values()]
    assert shares == pytest.approx([1, 1, 2 / 3, 1 / 2])
    assert set(psutil.Process().children()) <= before
