"""No side of a comparison always goes first."""

from types import SimpleNamespace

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
