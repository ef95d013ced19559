"""Measures a process's peak memory under a budget, and what the budget costs in speed.

    python -m tritspec.tools.bench.memory peak MODEL [DRAFT_MODEL]
    python -m tritspec.tools.bench.memory warm MODEL [DRAFT_MODEL]
    python -m tritspec.tools.bench.memory cold MODEL [DRAFT_MODEL]

The budgets are a half and a quarter of the packed weights. `peak` runs each case in a new process. `warm`
and `cold` race plain decoding against drafts, and `cold` takes our weights' file out of the page cache
before every step. `peak` and `cold` need Linux.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument

from ...backends.codegen.jit import best_target
from ...backends.codegen.repack import Image
from ...backends.llvm.runtime.memory import StreamedModel
from ..engine.drafting.settings import DraftSettings
from ..engine.loading import Loaded, LoadOptions, load
from ..engine.request import Request
from ..engine.results import Stats
from ..formats.model import open_model
from .figures.script import run_script
from .harness.race import PLAIN, OurRunner, Run, chat_prompt, measure_tasks, race
from .harness.workload import DEFAULT_WORKLOAD, read_workload

SHARES = {"half": 2, "quarter": 4}
RACES = {"warm": (("chat", "edit"), 32), "cold": (("chat",), 24)}  # the tasks, and each answer's tokens
MB = 1e6


def budgets(model: str) -> dict[str, int]:
    size = Image(open_model(model).checkpoint, best_target().panel).size
    return {name: size // share for name, share in SHARES.items()}


def peak_bytes() -> int:
    """Return this process's peak resident set, with the pages of mapped files, and not its parent's."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _generate(
    cache: str, model: str, draft_model: str | None, budget: int | None, fill: bool, tokens: int
) -> dict[str, Any]:
    """Answer one prompt, and report the peak. With `fill`, the answer ends at the end of the context."""
    os.environ["TRITSPEC_CACHE"] = cache
    loaded = load(LoadOptions(model, draft_model=draft_model, memory_budget=budget))
    context = loaded.target.plan.context
    texts = read_workload(DEFAULT_WORKLOAD)
    prompt = chat_prompt(loaded, texts["edit"][0])
    if fill:
        text = loaded.files.tokenizer.encode("\n".join(text for task in texts.values() for text in task))
        prompt = (text * (1 + context // len(text)))[:context]
    prompt = prompt[: context - tokens]
    race([OurRunner(PLAIN, loaded, loaded.settings, 0)], prompt, tokens)
    return {"peak_mb": round(peak_bytes() / MB), "context": context, "prompt": len(prompt)}


def measure_peaks(model: str, draft_model: str | None, budget: int, tokens: int = 16) -> dict[str, Any]:
    """Measure each case in a new process. The first has an empty cache, so it repacks and compiles."""
    cases = {"first run": (draft_model, False), "later run": (None, False)}
    cases |= {"draft model": (draft_model, False)} if draft_model else {}
    cases |= {"full context": (draft_model, True)}
    report: dict[str, Any] = {"budget_mb": round(budget / MB)}
    with tempfile.TemporaryDirectory() as cache:
        for name, (drafter, fill) in cases.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                report[name] = process.submit(_generate, cache, model, drafter, budget, fill, tokens).result()
    return report


class _Runner(OurRunner):
    """Counts its drafts. A `cold` one runs as on a machine with no memory to spare for the page cache."""

    def __init__(self, name: str, loaded: Loaded, drafts: bool, cold: bool) -> None:
        super().__init__(name, loaded, loaded.settings if drafts else DraftSettings(()), sequence=int(drafts))
        self._cold = cold
        self._stats = dict[Request, Stats]()

    def run(self, prompt: list[int], max_tokens: int, result: Run) -> Iterator[None]:
        for _ in super().run(prompt, max_tokens, result):
            self._stats |= {request: request.stats for request in self._scheduler.running.values()}
            for model in self._loaded.target, self._loaded.draft_model:
                if self._cold and isinstance(model, StreamedModel) and sys.platform == "linux":
                    os.posix_fadvise(model.pager.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield

    def drafts_a_step(self) -> list[float]:
        """Return each request's mean number of drafted tokens in a step."""
        return [stats.drafted / max(1, stats.decode_steps) for stats in self._stats.values()]


def measure_speeds(
    model: str, draft_model: str | None, cold: bool, tasks: Sequence[str], tokens: int
) -> dict[str, Any]:
    """Race each budget against plain decoding with none, whose tokens every runner must also give."""
    runners = []
    for name, budget in {PLAIN: None, **budgets(model)}.items():
        alone = load(LoadOptions(model, memory_budget=budget))
        runners += [_Runner(name, alone, False, cold), _Runner(f"{name}, drafts", alone, True, cold)]
        if draft_model and budget:
            both = load(LoadOptions(model, draft_model=draft_model, memory_budget=budget))
            runners.append(_Runner(f"{name}, draft model", both, True, cold))
    prompts = {task: read_workload(DEFAULT_WORKLOAD)[task][:1] for task in tasks}
    figures = measure_tasks(alone, runners, prompts, tokens)["tasks"]
    return {**figures, "drafts_a_step": {runner.name: runner.drafts_a_step() for runner in runners}}


def main(
    what: Literal["peak", "warm", "cold"], model: str, draft_model: Annotated[str | None, Argument()] = None
) -> None:
    if what == "peak":
        report = {name: measure_peaks(model, draft_model, budget) for name, budget in budgets(model).items()}
    else:
        report = measure_speeds(model, draft_model, what == "cold", *RACES[what])
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    run_script(main)
