"""Tuning picks a true winner through noise, keeps it, and never changes a bit."""

import itertools
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from llvm_targets import RUNNABLE

from tritspec.backends.checkpoint import no_progress
from tritspec.backends.codegen.call import count
from tritspec.backends.codegen.jit import bind
from tritspec.backends.codegen.panels import pack
from tritspec.backends.llvm.backend import chosen_target
from tritspec.backends.llvm.kernels import inputs, linear
from tritspec.backends.llvm.tuning import choices, contest, tuner
from tritspec.refimpl.linear import linear as reference
from tritspec.refimpl.weights import quantize_q4_0
from tritspec.tools.engine.loading import LoadOptions, load

BEST = RUNNABLE[0]
WINNER = replace(BEST, streams=1, distance=4096)


def noisy_timers(costs, seed, jitter=0.1):
    """The host's speed halves and doubles, each time jitters, and one in ten loses a time slice."""
    chance, calls = random.Random(seed), itertools.count()

    def seconds(cost):
        drift = 1.5 + math.sin(next(calls) / 40) / 2
        return cost * drift * chance.lognormvariate(0, jitter) + 30 * (chance.random() < 0.1)

    return {name: lambda cost=cost: seconds(cost) for name, cost in costs.items()}


def winners(costs, **noise):
    return [contest.clear_winner("default", noisy_timers(costs, seed, **noise)) for seed in range(40)]


def test_a_gain_of_a_tenth_is_found_through_noise():
    assert set(winners({"slower": 1.1, "default": 1.0, "faster": 0.9, "equal": 1.0})) == {"faster"}


def test_noise_alone_almost_never_unseats_the_default():
    assert winners({"default": 1.0, "a": 1.0, "b": 1.0, "c": 1.0}).count("default") >= 38
    assert set(winners({"default": 1.0, "slower": 1.05}, jitter=0.3)) == {"default"}


def test_a_host_that_only_speeds_up_favours_nobody():
    calls = itertools.count()
    timers = dict.fromkeys(["default", "later"], lambda: 0.9 ** next(calls))
    assert contest.clear_winner("default", timers) == "default"


@pytest.mark.parametrize("target", choices.target_choices(BEST), ids=lambda target: target.name)
def test_every_choice_gives_the_references_bits(target):
    """Each prefetching is tried on a lone row, and each tile height on two tiles."""
    random = np.random.default_rng(0)
    matrix = quantize_q4_0(random.standard_normal((40, 96), np.float32))
    packed, x = pack(matrix, target.panel), random.standard_normal((16, 96), np.float32)
    codes = np.zeros((len(x), inputs.prepared_bytes(matrix.layout, target, 96)), np.uint8)
    quantize = bind(target, inputs.prepare_inputs(x, matrix.layout, codes))
    for row in range(len(x)):
        quantize(row)

    cases = [(each, 1) for each in choices.prefetch_choices(target)]
    cases += [(each, 2 * each.tile_rows) for each in choices.tile_choices(target)]
    for choice, rows in cases:
        out = np.zeros((rows, 40), np.float32)
        multiply = bind(choice, linear.linear(codes, packed, count(rows), out, min(rows, choice.tile_rows)))
        for panel in range(len(packed.panels)):
            multiply(panel)
        assert out.tobytes() == reference(x[:rows], matrix).tobytes(), choice


def test_the_probe_runs_and_its_contests_build_on_each_other(monkeypatch):
    def last_choice(default, timers):
        assert timers[default]() > 0
        return list(timers)[-1]

    monkeypatch.setattr(tuner, "cache_bytes", lambda: 1 << 20)
    monkeypatch.setattr(tuner, "prefetch_choices", lambda target: [WINNER])
    monkeypatch.setattr(tuner, "target_choices", lambda target: [])
    monkeypatch.setattr(tuner, "tile_choices", lambda target: [replace(target, tile_rows=3)])
    monkeypatch.setattr(tuner, "clear_winner", last_choice)
    assert tuner.fastest("", 2, no_progress) == replace(WINNER, tile_rows=3)


@pytest.fixture
def tunings(monkeypatch, tmp_path):
    """Tuning is on, with a cache of its own and a known winner. This lists the names that were tuned."""
    tuned = []
    monkeypatch.setenv("TRITSPEC_TUNE", "1")
    monkeypatch.setenv("TRITSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "fastest", lambda name, threads, progress: tuned.append(name) or WINNER)
    return tuned


def test_only_the_first_model_that_outgrows_the_caches_tunes(tunings, tiny, monkeypatch):
    used = []
    monkeypatch.setattr(
        "tritspec.tools.engine.loading.load_models",
        lambda backend, *_: used.extend(backend.loader.args) or [0],
    )
    options = LoadOptions(tiny, draft="none")
    load(options)
    monkeypatch.setattr(choices, "LEAST_CACHE", 0)
    monkeypatch.setattr(choices, "cache_bytes", lambda: 1000)
    load(replace(options, memory_budget="1GB"))
    assert not tunings
    load(options)
    load(options)
    assert tunings == [""]
    assert used == [BEST, BEST, WINNER, WINNER]


def test_those_who_start_together_tune_once(tunings):
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: tuner.tune_once("", 1, no_progress), range(4)))
    assert tunings == [""]
    assert (chosen_target(""), chosen_target(BEST.name)) == (WINNER, BEST)


@pytest.mark.parametrize("change", ["damage", "cpu", "version", "off"])
def test_a_winner_that_may_not_hold_is_ignored(tunings, monkeypatch, change):
    tuner.tune_once("", 1, no_progress)
    path = choices.note("").path
    {
        "damage": lambda: path.write_bytes(path.read_bytes().replace(b"4096", b"4097")),
        "cpu": lambda: monkeypatch.setattr(choices, "host_cpu", lambda: "another"),
        "version": lambda: monkeypatch.setattr(choices, "VERSION", 0),
        "off": lambda: monkeypatch.setenv("TRITSPEC_TUNE", "0"),
    }[change]()
    assert chosen_target("") == BEST


def test_a_cache_that_cannot_keep_the_winner_costs_no_tuning(tunings, tmp_path, run):
    (tmp_path / "cache").write_text("a file, so that even root cannot write a folder here")
    tuner.tune_once("", 1, no_progress)
    status, _, errors = run("info", "--tune")
    assert (tunings, status) == ([], 1)
    assert "cannot write to the cache" in errors


def test_info_shows_the_tuning_and_can_repeat_it(tunings, run):
    assert json.loads(run("info", "--json")[1])["tuning"] == {"timed": False, **choices.settings(BEST)}
    for _ in range(2):
        assert "prefetching 4,096 bytes ahead" in run("info", "--tune")[1]
    assert tunings == ["", ""]
    assert "only the llvm backends" in run("info", "--tune", "--backend", "numpy")[2]


def test_a_cache_that_cores_share_counts_once(tmp_path):
    for cpu, sharers in enumerate(["0-1", "0-1", "2"]):
        folder = tmp_path / f"cpu{cpu}/cache/index3"
        folder.mkdir(parents=True)
        (folder / "shared_cpu_list").write_text(sharers)
        (folder / "size").write_text("98304K\n")
    assert choices.cache_bytes(tmp_path) == 192 << 20
    assert choices.cache_bytes(tmp_path / "absent") == choices.LEAST_CACHE
