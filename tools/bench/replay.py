"""Tune the drafters on recorded generations, where a setting can be tried in a moment and without noise.

    python -m tritspec.tools.bench.replay MODEL DRAFT_MODEL PROMPTS.jsonl

sweeps AdaPLD's settings, then fits the cue weights and prints them as tools/engine/drafting/priors.json.
A replay's rejected rows are those of the recorded run, whatever tree the planner chose.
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
from ...refimpl.acceptance import Guess, Weights
from ...refimpl.costs import StepCosts
from ..engine.drafting.adapld import taps
from ..engine.drafting.drafter import Verified
from ..engine.drafting.settings import ADAPLD_PAYS_FROM, Beliefs, DraftSettings, settings_for
from ..engine.drafting.speculator import Speculator
from ..engine.loading import Loaded, LoadOptions, load
from ..engine.ngram.store import NgramStore
from ..engine.params import SamplingParams
from ..engine.request import Request
from ..engine.scheduling.scheduler import Scheduler
from .figures.fitting import Example, fit_weights
from .figures.recording import Playback, Recording, Strays, strays_of, trace
from .figures.script import run_script
from .harness.race import chat_prompt
from .harness.workload import read_workload

MAX_TOKENS = 128
RECORDED_NODES = 7
FITTED = ("lookup", "ngram", "adapld", "recycled", "model")
SWEEP: dict[str, Sequence[Any]] = {
    "depth": (0.1, 0.3, 0.5, 0.7, 0.9),
    "threshold": (0.3, 0.5, 0.7, 0.9, 2.0),
    "copy_length": (4, 8, 16, 31),
    "branches": (0, 1, 2, 4, 8),
    "confident": (0.0, 0.5, 0.7, 0.9),
}
# Seconds of SmolLM2-1.7B and 135M in Q4_0, on two Zen 5 cores: (memory, each row), and the head alone.
TARGET_COSTS = (0.021, 0.0030)
DRAFT_COSTS = (0.0028, 0.0004)
HEAD_SECONDS = 0.002


def record(loaded: Loaded, tasks: dict[str, list[str]]) -> list[Recording]:
    assert loaded.draft_model
    tapped = tuple(taps(adapld.Settings(depth), loaded.target.config.layers)[0] for depth in SWEEP["depth"])
    (target,) = load_models(loaded.backend, [replace(loaded.target.plan, taps=tapped)], loaded.threads)
    strays: Strays = {}

    class Recorder(Speculator):
        def observe(self, sequence: int, step: Verified) -> None:
            strays.update(strays_of(step))
            super().observe(sequence, step)

    settings = DraftSettings(("lookup", "recycled"), fixed_size=RECORDED_NODES)
    scheduler = Scheduler(loaded.target, Recorder(settings, loaded.target, None, None), [1])
    recordings = []
    for task, texts in tasks.items():
        for prompt in (chat_prompt(loaded, text) for text in texts):
            request = Request(prompt, SamplingParams(MAX_TOKENS), loaded.files, target.plan.context)
            scheduler.waiting.append(request)
            while not scheduler.idle:
                scheduler.step()
            traces = trace(target, request.tokens), trace(loaded.draft_model, request.tokens)
            recordings.append(Recording(task, prompt, request.tokens, *traces, dict(strays)))
            strays.clear()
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


def replay(
    loaded: Loaded, recordings: Sequence[Recording], settings: DraftSettings
) -> tuple[dict[str, float], dict[bool, list[Example]]]:
    """Return each task's gain in decoding, and the tested guesses by whether the draft model had a say."""
    assert loaded.draft_model
    model = Playback(loaded.target, tap=SWEEP["depth"].index(settings.adapld.depth))
    draft_model = Playback(loaded.draft_model)
    examples: dict[bool, list[Example]] = {False: [], True: []}

    class Listener(Speculator):
        def observe(self, sequence: int, step: Verified) -> None:
            super().observe(sequence, recording.with_strays(step))

        def learn(self, guesses: list[Guess], truth: int, weights: Weights) -> None:
            examples[any(guess.cue.startswith("model") for guess in guesses)].append((guesses, truth))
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
        settings = replace(
            settings, weights=Beliefs(fit_weights(examples[False]), fit_weights(examples[True]))
        )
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
    tables = {}
    for team in *((source,) for source in FITTED), *autos:
        beliefs = tuned("+".join(team), DraftSettings(team)).weights
        assert beliefs
        tables["+".join(team)] = beliefs.asked if "model" in team else beliefs.unasked
    print(json.dumps(tables, indent=1))


if __name__ == "__main__":
    run_script(main)
