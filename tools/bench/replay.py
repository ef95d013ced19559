"""Tune the drafters on recorded generations, where a setting can be tried in a moment and without noise.

    python -m tritspec.tools.bench.replay MODEL DRAFT_MODEL PROMPTS.jsonl

sweeps AdaPLD's settings, then fits the cue weights and prints them as tools/engine/drafting/priors.json.
A recording holds only the rows that were right, so a replay understates what recycling learns.
"""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from ...backends.registry import load_models
from ...refimpl import adapld
from ...refimpl.acceptance import Guess, Weights, learn
from ...refimpl.costs import StepCosts
from ..engine.drafting.adapld import taps
from ..engine.drafting.settings import ADAPLD_PAYS_FROM, MODES, DraftSettings, settings_for
from ..engine.drafting.speculator import Speculator
from ..engine.loading import Loaded, LoadOptions, load
from ..engine.ngram.store import NgramStore
from ..engine.params import SamplingParams
from ..engine.request import Request
from ..engine.scheduling.scheduler import Scheduler
from .figures.recording import Playback, Recording, trace
from .figures.script import run_script
from .harness.race import OurRunner, chat_prompt, race
from .harness.workload import read_workload

MAX_TOKENS = 128
SWEEP: dict[str, Sequence[Any]] = {
    "depth": (0.1, 0.3, 0.5, 0.7, 0.9),
    "threshold": (0.3, 0.5, 0.7, 0.9, 2.0),
    "copy_length": (4, 8, 16, 31),
    "branches": (0, 1, 2, 4, 8),
    "confident": (0.0, 0.5, 0.7, 0.9),
}
# Seconds, as SmolLM2-1.7B and 135M in Q4_0 take them on two cores: (memory, each row), and the head alone.
TARGET_COSTS = (0.038, 0.0115)
DRAFT_COSTS = (0.0042, 0.0011)
HEAD_SECONDS = 0.003


def record(loaded: Loaded, tasks: dict[str, list[str]]) -> list[Recording]:
    assert loaded.draft_model
    tapped = tuple(taps(adapld.Settings(depth), loaded.target.config.layers)[0] for depth in SWEEP["depth"])
    (target,) = load_models(loaded.backend, [replace(loaded.target.plan, taps=tapped)], loaded.threads)
    runner = OurRunner("greedy", loaded, DraftSettings(("lookup",)), sequence=1)
    recordings = []
    for task, texts in tasks.items():
        for prompt in (chat_prompt(loaded, text) for text in texts):
            tokens = prompt + race([runner], prompt, MAX_TOKENS)[runner.name].tokens
            recordings.append(
                Recording(task, prompt, tokens, trace(target, tokens), trace(loaded.draft_model, tokens))
            )
    return recordings


class FixedCosts(StepCosts):
    """Adds up what the steps would have taken, at costs that never change."""

    def __init__(self, memory: float, per_row: float) -> None:
        super().__init__()
        self.memory = memory
        self.per_row = per_row
        self.total = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        self.total += self.seconds(rows)


Example = tuple[list[Guess], int]


def replay(
    loaded: Loaded, recordings: Sequence[Recording], settings: DraftSettings
) -> tuple[dict[str, float], list[Example]]:
    """Return each task's gain over plain decoding, and every guess that was put to the test."""
    assert loaded.draft_model
    model = Playback(loaded.target, tap=SWEEP["depth"].index(settings.adapld.depth))
    draft_model = Playback(loaded.draft_model, stand_ins=True)
    examples = []

    class Listener(Speculator):
        def learn(self, guesses: list[Guess], truth: int, weights: Weights) -> None:
            examples.append((guesses, truth))
            super().learn(guesses, truth, weights)

    speculator = Listener(settings, model, NgramStore(loaded.backend, loaded.files.tokenizer), draft_model)
    costs = speculator.costs = FixedCosts(*TARGET_COSTS)
    draft_costs = speculator.draft_costs = FixedCosts(*DRAFT_COSTS)
    plain = {recording.task: 0.0 for recording in recordings}
    drafted = dict(plain)
    for recording in recordings:
        model.tokens = draft_model.tokens = recording.tokens
        model.trace = recording.target
        draft_model.trace = recording.draft
        params = SamplingParams(max_tokens=len(recording.tokens) - len(recording.prompt))
        request = Request(recording.prompt, params, loaded.files, model.plan.context)
        scheduler = Scheduler(model, speculator, [0])
        scheduler.waiting.append(request)
        while not request.chunks:
            scheduler.step()
        costs.total = 0
        draft_costs.total = 0
        model.head_calls = 0
        while not scheduler.idle:
            scheduler.step()
        plain[recording.task] += (len(recording.tokens) - len(recording.prompt) - 1) * costs.seconds(1)
        drafted[recording.task] += costs.total + draft_costs.total + model.head_calls * HEAD_SECONDS
    return {task: plain[task] / drafted[task] for task in plain}, examples


def fit(loaded: Loaded, recordings: Sequence[Recording], settings: DraftSettings) -> DraftSettings:
    """Fit the weights and replay by turns, since the weights decide which nodes get tested."""
    for _ in range(2):
        _, examples = replay(loaded, recordings, settings)
        weights: Weights = {}
        for rate in 0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.005:
            for guesses, truth in random.Random(0).sample(examples, len(examples)):
                learn(guesses, truth, weights, rate)
        settings = replace(settings, weights={cue: round(weights[cue], 2) for cue in sorted(weights)})
    return settings


def main(model: str, draft_model: str, prompts: str) -> None:
    loaded = load(LoadOptions(model, draft_model=draft_model))
    recordings = record(loaded, read_workload(Path(prompts)))
    random.Random(0).shuffle(recordings)

    def tuned(label: str, settings: DraftSettings) -> DraftSettings:
        settings = fit(loaded, recordings, settings)
        gains, _ = replay(loaded, recordings, settings)
        print(
            f"{label}: {mean(gains.values()):.3f}",
            *(f"{k} {v:.2f}" for k, v in gains.items()),
            file=sys.stderr,
        )
        return settings

    for name, values in SWEEP.items():
        for value in values:
            tuned(f"{name} {value}", DraftSettings(("adapld",), replace(adapld.Settings(), **{name: value})))
    autos = (
        settings_for("auto", has, size).sources for has in (False, True) for size in (0, ADAPLD_PAYS_FROM)
    )
    teams = [*((source,) for source in MODES["auto"]), *autos]
    print(json.dumps({"+".join(t): tuned("+".join(t), DraftSettings(t)).weights for t in teams}, indent=1))


if __name__ == "__main__":
    run_script(main)
