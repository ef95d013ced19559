"""Measures what a step loses when its threads do not have the cores to themselves.

    python -m tritspec.tools.bench.cores.contention MODEL

A neighbour is a process that spins. Beside n of them, c threads on c cores have a fair share of c / (c + n).
"Kept" is the rate over that share of the undisturbed rate, so at 1 nothing else is lost.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Annotated, Any, NamedTuple

import numpy as np
import psutil
from typer import Option

from ....backends.contract import MAX_ROWS, Model
from ....backends.cpu import cpu_name, usable_cpus
from ....backends.registry import load_models
from ....refimpl.kv import chain
from ...engine.loading import LoadOptions, load
from ..figures.script import run_script
from ..harness.steps import Ours
from ..harness.timing import interleave, median_ratio

ALONE = "alone"
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10**5))"


class Case(NamedTuple):
    threads: int
    neighbours: int


@contextmanager
def _suspended_neighbour() -> Iterator[psutil.Process]:
    with subprocess.Popen([sys.executable, "-S", "-c", _SPIN], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout
            child.stdout.readline()
            neighbour = psutil.Process(child.pid)
            neighbour.suspend()
            yield neighbour
        finally:
            child.kill()


def _rate(model: Model, tokens: Sequence[int], neighbours: Sequence[psutil.Process], seconds: float) -> float:
    """Count tokens a second. It is a mean, because a median would hide the steps that stall."""
    for neighbour in neighbours:
        neighbour.resume()
    start = time.perf_counter()
    done = 0
    while (elapsed := time.perf_counter() - start) < seconds or not done:
        model.step(chain(tokens))
        model.cache.rollback(0)
        done += len(tokens)
    for neighbour in neighbours:
        neighbour.suspend()
    return done / elapsed


def measure_contention(model: str, depth: int, seconds: float, rounds: int) -> dict[str, Any]:
    """Every CPU that the process may use gets a thread, so that no neighbour finds a free one."""
    cpus = len(usable_cpus())
    cases = {
        ALONE: Case(cpus, 0),
        "twice the threads": Case(2 * cpus, 0),
        "one neighbour": Case(cpus, 1),
        "a neighbour on each core": Case(cpus, cpus),
    }
    loaded = load(LoadOptions(model, threads=cpus, context=depth + MAX_ROWS, draft="none"))
    models = {cpus: loaded.target, 2 * cpus: load_models(loaded.backend, [loaded.target.plan], 2 * cpus)[0]}
    tokens = (
        np.random.default_rng(0).integers(loaded.target.config.vocabulary, size=depth + MAX_ROWS).tolist()
    )
    Ours(loaded.target).run(tokens[:depth], 0)
    models[2 * cpus].cache.restore(0, loaded.target.cache.snapshot(0))

    def turn(case: Case, rows: int, _round: int) -> float:
        return _rate(models[case.threads], tokens[depth:][:rows], neighbours[: case.neighbours], seconds)

    def figures(rows: int) -> dict[str, Any]:
        rates = interleave({name: partial(turn, case, rows) for name, case in cases.items()}, range(rounds))
        shares = {name: cpus / (cpus + case.neighbours) for name, case in cases.items()}
        return {
            name: {"rate": median(each), "kept": median_ratio(each, rates[ALONE]) / shares[name]}
            for name, each in rates.items()
        }

    with ExitStack() as stack:
        neighbours = [stack.enter_context(_suspended_neighbour()) for _ in range(cpus)]
        return {"cpu": cpu_name(), "cpus": cpus, "decode": figures(1), "prefill": figures(MAX_ROWS)}


def main(
    model: str,
    depth: Annotated[int, Option(min=1, help="The tokens in the cache.")] = 512,
    seconds: Annotated[float, Option(min=0, help="Of each turn.")] = 0.5,
    rounds: Annotated[int, Option(min=1)] = 5,
) -> None:
    """Time prefill and decoding with too many threads, and beside busy processes."""
    print(json.dumps(measure_contention(model, depth, seconds, rounds), indent=2))


if __name__ == "__main__":
    run_script(main)
