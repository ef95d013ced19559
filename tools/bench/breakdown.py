"""Shows where the time of a whole request goes.

    python -m tritspec.tools.bench.breakdown MODEL [--prompts FILE] [--draft-model MODEL] [--top-p 0.95]

Every kernel call is put between two readings of the CPU's clock. What the threads do not spend in a kernel
during a step, they spend at its barriers.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from ...backends.codegen.call import Call, Int, Kernel, LongPointer
from ...backends.codegen.jit import bind
from ...backends.codegen.vector import I64
from ...backends.contract import Backend
from ...backends.llvm.runtime.model import NativeModel
from ...backends.llvm.runtime.pool import Pool
from ...backends.llvm.runtime.program import ParallelLoop, Program
from ...refimpl.errors import Error
from ..engine.loading import Loaded, LoadOptions, load
from ..engine.params import SamplingParams
from ..engine.request import Request
from .figures.script import run_script
from .harness.race import chat_prompt
from .harness.workload import DEFAULT_WORKLOAD, read_workload

PARTS = ("matmul", "attention", "rest of the step")
_PART_OF = {"_emit_linear": 0, "_emit_expert_linear": 0, "_emit_attention": 1}
_STRIDE = 16  # words between two threads' counters, so that they share no cache line


def _emit_stamp(k: Kernel, ticks: LongPointer, part: Int, sign: Int) -> None:
    ticks[k.thread * _STRIDE + part] += k.call("llvm.readcyclecounter", I64) * sign


class _TimedPool:
    """Stands in for a model's pool, and runs its programs with stamps."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.target = pool.target
        self._programs: dict[Program, Program] = {}
        self._ticks = np.zeros((pool.threads + 1, _STRIDE), np.int64)  # the last row is for whole runs
        self._enter, self._leave = (
            bind(pool.target, Call(_emit_stamp, self._ticks[-1], 0, sign), hold_gil=True) for sign in (-1, 1)
        )
        self._seconds = 0.0

    def _stamped(self, loop: ParallelLoop) -> ParallelLoop:
        part = _PART_OF.get(loop.calls[0].emitter.__name__, 2)
        before, after = (Call(_emit_stamp, self._ticks, part, sign) for sign in (-1, 1))
        return replace(loop, calls=[before, *loop.calls, after])

    def run(self, program: Program, *arguments: Any, **keywords: Any) -> None:
        if program not in self._programs:
            self._programs[program] = Program(self.target, [self._stamped(loop) for loop in program.loops])
        start = time.perf_counter()
        self._enter()
        self._pool.run(self._programs[program], *arguments, **keywords)
        self._leave()
        self._seconds += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        """Return the seconds since the last call."""
        shares = self._ticks[:-1, : len(PARTS)].mean(axis=0) / max(1, self._ticks[-1, 0])
        parts = dict(zip(PARTS, (shares * self._seconds).tolist(), strict=True))
        parts["barriers"] = self._seconds - sum(parts.values())
        self._ticks[:] = 0
        self._seconds = 0.0
        return parts


def breakdown(loaded: Loaded, prompts: Sequence[list[int]], params: SamplingParams) -> dict[str, Any]:
    """Measure the seconds of the prefill and of the decoding, and each part's share of them."""
    target = loaded.target
    draws = list[float]()
    if not isinstance(target, NativeModel):
        raise Error("only an llvm backend has kernels to time")
    pool = target._pool = _TimedPool(target._pool)  # type: ignore[assignment]

    def sample(*arguments: Any) -> int:
        start = time.perf_counter()
        token: int = loaded.backend.kernels["sample"](*arguments)
        draws.append(time.perf_counter() - start)
        return token

    scheduler = replace(loaded, backend=Backend("timed", {"sample": sample})).scheduler([0])

    def steps(prompt: list[int], params: SamplingParams) -> Iterator[tuple[str, dict[str, float]]]:
        request = Request(prompt, params, loaded.files, target.plan.context)
        scheduler.waiting.append(request)
        while not scheduler.idle:
            stage = "decode" if request.stats.generated_tokens else "prefill"
            drafted = request.stats.draft_seconds
            start = time.perf_counter()
            scheduler.step()
            seconds = time.perf_counter() - start
            parts = pool.take() | {"drafting": request.stats.draft_seconds - drafted, "sampling": sum(draws)}
            draws.clear()
            yield stage, parts | {"Python": seconds - sum(parts.values())}
        scheduler.forget()

    list(steps(prompts[0][:2], replace(params, max_tokens=2)))  # to build the programs
    stages: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for stage, parts in (step for prompt in prompts for step in steps(prompt, params)):
        for part, seconds in parts.items():
            stages[stage][part] += seconds
    return {stage: _shares(parts) for stage, parts in stages.items()}


def _shares(parts: dict[str, float]) -> dict[str, float]:
    total = sum(parts.values())
    return {"seconds": total} | {part: seconds / total for part, seconds in parts.items()}


def main(
    model: str,
    prompts: Path = DEFAULT_WORKLOAD,
    limit: Annotated[int, Option(min=1, help="The prompts of each task.")] = 1,
    depth: Annotated[int | None, Option(min=1, help="Use one prompt of this many random tokens.")] = None,
    max_tokens: Annotated[int, Option("-n", help="The tokens of each answer.")] = 128,
    draft: str = "auto",
    draft_model: str | None = None,
    top_p: Annotated[float | None, Option(help="Sample with it, at temperature 0.8.")] = None,
    logprobs: Annotated[int | None, Option(min=0, help="Score each token, and this many others.")] = None,
    penalties: Annotated[bool, Option(help="Apply a repetition and a presence penalty.")] = False,
) -> None:
    """Account for the time of whole requests."""
    loaded = load(LoadOptions(model, draft=draft, draft_model=draft_model))
    if depth:
        encoded = [np.random.default_rng(0).integers(loaded.target.config.vocabulary, size=depth).tolist()]
    else:
        tasks = read_workload(prompts, limit)
        encoded = [chat_prompt(loaded, text) for texts in tasks.values() for text in texts]
    temperature = 0.8 if top_p else 0.0
    params = SamplingParams(max_tokens, temperature, top_p=top_p or 1.0, seed=0, ignore_eos=bool(depth))
    params = replace(params, logprobs=logprobs)
    if penalties:
        params = replace(params, repetition_penalty=1.1, presence_penalty=0.5)
    print(json.dumps(breakdown(loaded, encoded, params), indent=2))


if __name__ == "__main__":
    run_script(main)
