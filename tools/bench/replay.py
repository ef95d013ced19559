"""Tune the drafters on recorded generations, where a setting can be tried in a moment and without noise.

    python -m tritspec.tools.bench.replay MODEL DRAFT_MODEL PROMPTS.jsonl

sweeps AdaPLD's settings, then fits the cue weights and prints them as tools/engine/drafting/priors.json.
A recording holds only the rows that were right, so a replay understates what recycling learns.
"""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.contract import MAX_ROWS, Model, Outputs
from ...backends.registry import load_models
from ...refimpl import adapld
from ...refimpl.acceptance import Guess, Weights, learn
from ...refimpl.arithmetic import Floats
from ...refimpl.costs import StepCosts
from ...refimpl.kv import Ledger, Row
from ...refimpl.tree import Path as TreePath
from ..engine.drafting.adapld import taps
from ..engine.drafting.drafter import Drafter, Verified
from ..engine.drafting.settings import MODES, DraftSettings
from ..engine.drafting.speculator import Speculator
from ..engine.loading import SEQUENCES, Loaded, load
from ..engine.ngram_store import NgramStore
from ..engine.params import SamplingParams
from ..engine.request import Request
from ..engine.scheduler import Scheduler
from .race import chat_prompt
from .workload import read_workload

PARAMS = SamplingParams(max_tokens=128)
SWEEP: dict[str, Sequence[Any]] = {
    "depth": (0.1, 0.3, 0.5, 0.7, 0.9),
    "threshold": (0.3, 0.5, 0.7, 0.9, 2.0),
    "copy_length": (4, 8, 16, 31),
    "branches": (0, 1, 2, 4, 8),
    "confident": (0.0, 0.5, 0.7, 0.9),
}
# Seconds, as SmolLM2-1.7B and 135M in Q4_0 take them on two cores: (memory, each row), and the head alone.
TARGET_COSTS, DRAFT_COSTS, HEAD_SECONDS = (0.038, 0.0115), (0.0042, 0.0011), 0.003


@dataclass
class Recording(Drafter):
    """A drafter that never guesses, and keeps what it is shown."""

    task: str
    prompt: list[int]
    tokens: list[int]  # the prompt and the output
    states: list[Floats] = field(default_factory=list)  # [taps, width] for each position
    top: NDArray[np.int32] = field(init=False)
    top_logits: Floats = field(init=False)

    def guesses(self, path: TreePath) -> Sequence[Guess]:
        return ()

    def observe(self, step: Verified) -> None:
        self.states += list(np.stack(step.outputs.hidden, axis=1)[step.kept])

    def add_logits(self, model: Model) -> None:
        final, tops, logits = np.stack([state[-1] for state in self.states]), [], []
        for first in range(0, len(final), MAX_ROWS):
            outputs = model.head(final[first : first + MAX_ROWS])
            tops.append(outputs.top.copy())
            logits.append(np.take_along_axis(outputs.logits, outputs.top, axis=1))
        self.top, self.top_logits = np.concatenate(tops), np.concatenate(logits)


def record(loaded: Loaded, tasks: dict[str, list[str]]) -> list[Recording]:
    layers = loaded.target.config.layers
    tapped = (*(taps(adapld.Settings(depth), layers)[0] for depth in SWEEP["depth"]), layers - 1)
    (model,) = load_models(loaded.backend, [replace(loaded.target.plan, taps=tapped)], loaded.threads)
    recordings: dict[Request, Recording] = {}

    class Recorder(Speculator):
        def drafters(self, sequence: int, request: Request) -> list[Drafter]:
            return [recordings[request]]

    for task, prompts in tasks.items():
        for prompt in prompts:
            request = Request(chat_prompt(loaded, prompt), PARAMS, loaded.files, model.plan.context)
            recordings[request] = Recording(task, request.prompt, request.tokens)
            scheduler = Scheduler(model, Recorder(DraftSettings(()), model, None, None), [0])
            scheduler.waiting.append(request)
            while not scheduler.idle:
                scheduler.step()
            recordings[request].add_logits(model)
    return list(recordings.values())


class FixedCosts(StepCosts):
    """Costs that learn nothing, and add up what the steps would have taken."""

    def __init__(self, memory: float, per_row: float) -> None:
        super().__init__()
        self.memory, self.per_row, self.total = memory, per_row, 0.0

    def observe(self, rows: int, seconds: float) -> None:
        self.total += self.seconds(rows)


class ReplayedModel(Model):
    """Rows on the recorded path get their recorded outputs, and the rest get NaN."""

    recording: Recording

    def __init__(self, real: Model, depth: float) -> None:
        super().__init__(real.plan, Ledger(real.plan.context))
        self._real, self._tap, self.head_calls = real, SWEEP["depth"].index(depth), 0

    def _step(self, rows: Sequence[Row]) -> Outputs:
        tokens, states = self.recording.tokens, self.recording.states
        positions: list[int] = []
        for row, place in zip(rows, self.cache.place(rows), strict=True):
            right = place.position < len(states) and tokens[place.position] == row.token
            positions.append(
                place.position if right and (row.parent < 0 or positions[row.parent] >= 0) else -1
            )
        ranking = np.stack([states[position][self._tap] for position in positions])
        final = np.broadcast_to(
            np.array(positions, np.float32)[:, None], ranking.shape
        )  # `_head` needs no more
        wanted = [position for position, row in zip(positions, rows, strict=True) if row.logits]
        return self._outputs(wanted)._replace(hidden=(ranking, final))

    def _head(self, hidden: Floats) -> Outputs:
        self.head_calls += 1
        return self._outputs([int(position) for position in hidden[:, 0]])

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        return self._real.embed(tokens.tolist())

    def _outputs(self, positions: list[int]) -> Outputs:
        top, logits = (
            self.recording.top[positions],
            np.full((len(positions), self.config.vocabulary), -1e9, np.float32),
        )
        np.put_along_axis(logits, top, self.recording.top_logits[positions], axis=1)
        logits[np.array(positions, int) < 0] = np.nan
        return Outputs(logits, top)


Example = tuple[list[Guess], int]


def replay(
    loaded: Loaded, recordings: Sequence[Recording], settings: DraftSettings
) -> tuple[dict[str, float], list[Example]]:
    """Each task's gain over plain decoding, and every guess that was put to the test."""
    model, examples = ReplayedModel(loaded.target, settings.adapld.depth), []
    ngrams = NgramStore(loaded.backend, loaded.files.tokenizer)
    speculator = Speculator(
        settings, model, ngrams, loaded.draft_model, on_lesson=lambda *e: examples.append(e)
    )
    costs = speculator.costs = FixedCosts(*TARGET_COSTS)
    draft_costs = speculator.draft_costs = FixedCosts(*DRAFT_COSTS)
    plain, drafted = ({recording.task: 0.0 for recording in recordings} for _ in range(2))
    for recording in recordings:
        model.recording, scheduler = recording, Scheduler(model, speculator, [SEQUENCES])
        request = Request(recording.prompt, PARAMS, loaded.files, model.plan.context)
        scheduler.waiting.append(request)
        while not request.chunks:
            scheduler.step()
        costs.total, draft_costs.total, model.head_calls = 0, 0, 0
        while not scheduler.idle:
            scheduler.step()
        plain[recording.task] += (len(recording.states) - len(recording.prompt)) * costs.seconds(1)
        drafted[recording.task] += costs.total + draft_costs.total + model.head_calls * HEAD_SECONDS
    return {task: plain[task] / drafted[task] for task in plain}, examples


def fit(loaded: Loaded, recordings: Sequence[Recording], settings: DraftSettings) -> DraftSettings:
    """The weights decide which nodes get tested, so fitting and replaying take turns."""
    for _ in range(2):
        _, examples = replay(loaded, recordings, settings)
        weights: Weights = {}
        for rate in 0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.005:
            for guesses, truth in random.Random(0).sample(examples, len(examples)):
                learn(guesses, truth, weights, rate)
        settings = replace(settings, weights={cue: round(weights[cue], 2) for cue in sorted(weights)})
    return settings


def main(model: str, draft_model: str, prompts: str) -> None:
    loaded = load(model, draft_model=draft_model)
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
    everything = MODES["auto"]
    teams = [*((source,) for source in everything), everything[:-1], everything]
    print(json.dumps({"+".join(t): tuned("+".join(t), DraftSettings(t)).weights for t in teams}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
