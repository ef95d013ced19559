"""Measures what SubTernary's runtime costs and brings.

    python -m tritspec.tools.bench.runtime MODEL DRAFT_MODEL OTHER_DRAFT_MODEL [PROMPTS.jsonl]

times a rollback and a switch between models, and then races each draft model, and the first one again
with an arena and threads of its own.
"""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

from typer import Argument

from ...backends.contract import Model, ModelPlan
from ...backends.registry import load_models
from ...refimpl.kv import Row, chain
from ..engine.drafting.settings import DraftSettings
from ..engine.loading import Loaded, LoadOptions, load
from ..formats.model import open_model
from .figures.script import run_script
from .harness.race import PLAIN, OurRunner, measure_tasks
from .harness.steps import Ours
from .harness.timing import seconds
from .harness.workload import DEFAULT_WORKLOAD, read_workload

ROUNDS = 30


def rollback_microseconds(model: Model, lengths: tuple[int, ...]) -> dict[int, float]:
    """Time a rollback of eight rows at each length. Only the cache's ledger is filled: no step runs."""
    cache = model.cache
    times = {length: list[float]() for length in lengths}
    for sequence, length in enumerate(lengths):
        cache.place(chain([0] * length, sequence))
        cache.commit(sequence, range(length))
    for _ in range(10 * ROUNDS):
        for sequence, length in enumerate(lengths):
            cache.place(chain([0] * 8, sequence))
            times[length].append(seconds(cache.rollback, sequence))
    for sequence in range(len(lengths)):
        cache.truncate(sequence, 0)
    return {length: 1e6 * median(times[length]) for length in lengths}


def switch_microseconds(target: Model, draft: Model) -> float:
    """Measure how much longer the draft model's step takes after the target's than after its own."""
    for model in target, draft:
        Ours(model).run([0] * 64, 0)
    extra = []
    for _ in range(ROUNDS):
        rows = [Row(0, logits=True)]
        target.step(rows)
        switched = seconds(draft.step, rows)
        stayed = seconds(draft.step, rows)
        extra.append(switched - stayed)
        for model in target, draft:
            model.cache.rollback(0)
    return 1e6 * median(extra)


def measure_runtime(
    loaded: Loaded, other_plan: ModelPlan, tasks: dict[str, list[str]], max_tokens: int = 128
) -> dict[str, Any]:
    assert loaded.draft_model
    plans = [loaded.target.plan, loaded.draft_model.plan, other_plan]
    target, draft, other = load_models(loaded.backend, plans, loaded.threads)
    (apart,) = load_models(loaded.backend, plans[1:2], loaded.threads)
    context = target.plan.context
    report = {
        "rollback_us": rollback_microseconds(target, (min(128, context // 4), min(8000, context - 8))),
        "switch_us": {
            "shared": switch_microseconds(target, draft),
            "apart": switch_microseconds(target, apart),
        },
    }
    entries = {PLAIN: None, "draft model": draft, "draft model, apart": apart, "other draft model": other}
    runners = [
        OurRunner(
            name,
            replace(loaded, target=target, draft_model=model),
            DraftSettings(("model",) * bool(model)),
            i,
        )
        for i, (name, model) in enumerate(entries.items())
    ]
    return {**report, **measure_tasks(loaded, runners, tasks, max_tokens)["mean"]}


def main(
    model: str,
    draft_model: str,
    other_draft_model: str,
    prompts: Annotated[Path, Argument()] = DEFAULT_WORKLOAD,
) -> None:
    loaded = load(LoadOptions(model, draft="model", draft_model=draft_model))
    assert loaded.draft_model
    other_plan = replace(loaded.draft_model.plan, checkpoint=open_model(other_draft_model).checkpoint)
    print(json.dumps(measure_runtime(loaded, other_plan, read_workload(prompts, limit=1)), indent=2))


if __name__ == "__main__":
    run_script(main)
