"""What a memory budget holds a process to, and what it costs in speed.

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
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from ...backends.llvm.jit import best_target
from ...backends.llvm.memory import StreamedModel
from ...backends.llvm.repack import Image
from ..engine.drafting.settings import DraftSettings
from ..engine.loading import load
from ..formats.model import open_model
from .race import PLAIN, OurRunner, Run, chat_prompt, measure_tasks, race
from .workload import DEFAULT_WORKLOAD, read_workload

SHARES = {"half": 2, "quarter": 4}
TASKS = ("edit", "chat")
TOKENS = {"warm": 40, "cold": 24}  # of each answer
MB = 1e6


def budgets(model: str) -> dict[str, int]:
    size = Image(open_model(model).checkpoint, best_target().panel).size
    return {name: size // share for name, share in SHARES.items()}


def peak_bytes() -> int:
    """This process's highest resident set, with the pages of mapped files. Its parent's does not count."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _generate(
    cache: str, model: str, draft_model: str | None, budget: int | None, fill: bool, tokens: int
) -> dict[str, Any]:
    """`fill` asks for a prompt so long that the answer ends the context."""
    os.environ["TRITSPEC_CACHE"] = cache
    loaded = load(model, draft_model=draft_model, memory_budget=budget)
    context, texts = loaded.target.plan.context, read_workload(DEFAULT_WORKLOAD)
    prompt = chat_prompt(loaded, texts[TASKS[0]][0])
    if fill:
        text = loaded.files.tokenizer.encode("\n".join(text for task in texts.values() for text in task))
        prompt = (text * (1 + context // len(text)))[:context]
    prompt = prompt[: context - tokens]
    race([OurRunner(PLAIN, loaded, loaded.settings, 0)], prompt, tokens)
    return {"peak_mb": round(peak_bytes() / MB), "context": context, "prompt": len(prompt)}


def measure_peaks(model: str, draft_model: str | None, budget: int, tokens: int = 16) -> dict[str, Any]:
    """The first run has an empty cache, so it repacks and compiles."""
    cases = {"first run": (draft_model, False), "later run": (None, False)}
    cases |= {"draft model": (draft_model, False)} if draft_model else {}
    cases |= {"full context": (draft_model, True)}
    report: dict[str, Any] = {"budget_mb": round(budget / MB)}
    with tempfile.TemporaryDirectory() as cache:
        for name, (drafter, fill) in cases.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                report[name] = process.submit(_generate, cache, model, drafter, budget, fill, tokens).result()
    return report


class ColdRunner(OurRunner):
    """As on a machine with no memory to spare for the page cache."""

    def run(self, prompt: list[int], max_tokens: int, result: Run) -> Iterator[None]:
        for _ in super().run(prompt, max_tokens, result):
            for model in self._loaded.target, self._loaded.draft_model:
                if isinstance(model, StreamedModel) and sys.platform == "linux":
                    os.posix_fadvise(model.stream.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield


def measure_speeds(model: str, draft_model: str | None, cold: bool, tokens: int) -> dict[str, Any]:
    """Gains are over plain decoding with no budget, whose tokens every runner must also give."""
    whole, plain, runner = load(model, draft="none"), DraftSettings(()), ColdRunner if cold else OurRunner
    runners = [OurRunner(PLAIN, whole, plain, 0)]
    for name, budget in budgets(model).items():
        alone = load(model, memory_budget=budget)
        runners += [runner(name, alone, plain, 0), runner(f"{name}, drafts", alone, alone.settings, 1)]
        if draft_model:
            both = load(model, draft_model=draft_model, memory_budget=budget)
            runners.append(runner(f"{name}, draft model", both, both.settings, 0))
    tasks = {task: texts[:1] for task, texts in read_workload(DEFAULT_WORKLOAD).items() if task in TASKS}
    return dict(measure_tasks(whole, runners, tasks, tokens)["tasks"])


def main(what: str, model: str, draft_model: str | None = None) -> None:
    if what == "peak":
        report = {name: measure_peaks(model, draft_model, budget) for name, budget in budgets(model).items()}
    else:
        report = measure_speeds(model, draft_model, what == "cold", TOKENS[what])
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
