"""Simulates prefill and decoding on more cores than this machine has. Its figures are not measurements.

    python -m tritspec.tools.bench.cores.simulated MODEL [-t 8 -t 16 -t 64]

The step is lowered and cut as it would be for each number of threads. One real thread times every part, and
`simulator.py` deals the parts out by the pool's rules. The pool's overheads are measured on this machine's
cores. As a check, their number is both simulated and measured.
"""

import json
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Annotated, Any

import numpy as np
from typer import Option

from ....backends.contract import MAX_ROWS, Model
from ....backends.cpu import MAX_THREADS, cpu_name, default_threads
from ....backends.llvm.runtime.model import NativeModel
from ....refimpl.errors import Error
from ....refimpl.kv import chain
from ...engine.loading import LoadOptions, load
from ..figures.script import run_script
from ..harness.steps import Ours
from ..harness.timing import interleave, seconds
from .costs import StepCosts, TimedModel, measure_overheads, median_costs
from .simulator import Overheads, stage_seconds

LEFT_OUT = (
    "any limit on the memory bandwidth, caches or power that cores share",
    "the growth of the pool's overheads with the cores: `with_slow_barriers` guesses at it",
    "moving more than one row of activations between cores in a stage",
    "the cold start of a stolen part, and what a waiting thread gains by prefetching",
    "the system's interruptions",
)
SLOWER = 4  # times the measured overheads, in `with_slow_barriers`


def simulate(costs: StepCosts, speeds: Sequence[float], overheads: Overheads) -> float:
    """Give the seconds of a step. Python's share of it is serial."""
    return costs.python + sum(stage_seconds(parts.tolist(), speeds, overheads) for parts in costs.stages)


def _real_seconds(model: Model, tokens: Sequence[int]) -> float:
    taken = seconds(model.step, chain(tokens))
    model.cache.rollback(0)
    return taken


def _figures(costs: StepCosts, alone: float, cores: int, overheads: Overheads) -> dict[str, float]:
    slow = Overheads(SLOWER * overheads.barrier, overheads.patience, SLOWER * overheads.theft)
    work = min(alone, costs.total)  # if the cut step seems to take less, then the host was merely quieter
    return {
        "speedup": work / simulate(costs, [1] * cores, overheads),
        "with_slow_barriers": work / simulate(costs, [1] * cores, slow),
        "work_over_one_thread": costs.total / alone,  # cutting an item repeats some of its work
    }


def measure_simulated(model: str, core_counts: Sequence[int], depth: int, rounds: int) -> dict[str, Any]:
    """Simulate a full step of a prompt, and a step of one row, each after `depth` tokens."""
    real_cores = max(2, default_threads())
    real = load(LoadOptions(model, threads=real_cores, context=depth + MAX_ROWS, draft="none")).target
    if not isinstance(real, NativeModel):
        raise Error("only an llvm backend has parts to time")
    tokens = np.random.default_rng(0).integers(real.config.vocabulary, size=depth + MAX_ROWS).tolist()
    Ours(real).run(tokens[:depth], 0)
    prefix = real.cache.snapshot(0)
    timed = {cores: TimedModel(real, cores) for cores in sorted({1, real_cores, *core_counts})}
    for each in timed.values():
        each.cache.restore(0, prefix)
    overheads = measure_overheads(real._pool.target, real_cores)

    def figures(rows: int, steps: int) -> dict[str, Any]:
        def turn(cores: int | None, _round: int) -> list[Any]:
            step = timed[cores].time_step if cores else partial(_real_seconds, real)
            return [step(tokens[depth:][:rows]) for _ in range(steps)]

        turns = interleave({cores: partial(turn, cores) for cores in (None, *timed)}, range(rounds))
        samples = {cores: [step for turn in each for step in turn] for cores, each in turns.items()}
        alone = median_costs(samples[1]).total
        simulated = {
            cores: _figures(median_costs(samples[cores]), alone, cores, overheads)
            for cores in list(timed)[1:]
        }
        measured = {
            real_cores: {"speedup": median(step.total for step in samples[1]) / median(samples[None])}
        }
        return {"one_thread_ms": 1e3 * alone, "simulated": simulated, "measured": measured}

    return {
        "cpu": cpu_name(),
        "overheads_us": {name: 1e6 * each for name, each in overheads._asdict().items()},
        "decode": figures(1, steps=5),
        "prefill": figures(MAX_ROWS, steps=1),
        "left_out": LEFT_OUT,
    }


def main(
    model: str,
    cores: Annotated[
        list[int] | None, Option("-t", min=2, max=MAX_THREADS, help="Repeat it. By default 8, 16 and 64.")
    ] = None,
    depth: Annotated[int, Option(min=1, help="The tokens in the cache.")] = 512,
    rounds: Annotated[int, Option(min=1)] = 3,
) -> None:
    """Simulate prefill and decoding on each number of cores."""
    print(json.dumps(measure_simulated(model, cores or (8, 16, 64), depth, rounds), indent=2))


if __name__ == "__main__":
    run_script(main)
