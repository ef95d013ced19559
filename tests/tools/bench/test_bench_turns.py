"""No side of a comparison always goes first."""

from types import SimpleNamespace

import numpy as np

from tritspec.tools.bench.harness import race, steps, timing
from tritspec.tools.engine.loading import LoadOptions, load


def test_the_peer_prefills_first_in_every_other_round(tiny, monkeypatch):
    prefills = []

    def side(name):
        def run(tokens, position, every_row=False):
            if len(tokens) == 16:
                prefills.append(name)

        return SimpleNamespace(name=name, run=run)

    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(steps, "BandwidthMeter", lambda threads: SimpleNamespace(measure=lambda: 1e9))
    monkeypatch.setattr(steps.Ours, "run", staticmethod(side("ours").run))
    steps.measure_steps(load(LoadOptions(tiny, backend="numpy")), [side("peer")], 16, [1], rounds=3)
    assert prefills == ["ours", "peer", "peer", "ours", "ours", "peer"]


def test_a_share_sets_each_round_against_its_own_reading(tiny, monkeypatch):
    """In three rounds we reach 1/2, 1/4 and 1/8 of limits that are 1, 8 and 4 times the first one."""
    loaded = load(LoadOptions(tiny, backend="numpy"))
    model = loaded.target
    for meter, work in (
        ("BandwidthMeter", steps.decode_bytes(model, 16)),
        ("PeakMeter", steps.prefill_products(model, 16)),
    ):
        readings = SimpleNamespace(measure=iter([work, 8 * work, 4 * work]).__next__)
        monkeypatch.setattr(steps, meter, lambda threads, readings=readings: readings)
    times = iter(np.repeat([2, 0.5, 2], 1 + steps.REPEATS).tolist())
    monkeypatch.setattr(steps, "seconds", lambda *action: next(times))
    monkeypatch.setattr(steps.Ours, "run", lambda *arguments, **options: None)
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    report = steps.measure_steps(loaded, [], 16, [1], rounds=3)
    assert (report["bandwidth_share"], report["peak_share"]) == (0.25, 0.25)

    body = sum(
        t.shape[0] * t.shape[1]
        for n, t in model.plan.checkpoint.tensors.items()
        if n not in ("embedding", "head") and t.shape[1:]
    )
    assert report["prefill_products"] == 16 * body + model.config.vocabulary * model.config.width


def test_another_runner_starts_each_prompt(tiny):
    starts = []

    class Runner:
        plain, keeps_spinning = race.PLAIN, False

        def __init__(self, name):
            self.name = name

        def run(self, prompt, max_tokens, result):
            starts.append(self.name)
            yield

    loaded = load(LoadOptions(tiny, backend="numpy"))
    race.measure_tasks(loaded, [Runner(race.PLAIN), Runner("peer")], {"qa": ["a", "b"]}, 1)
    assert starts == [race.PLAIN, "peer", "peer", race.PLAIN]
