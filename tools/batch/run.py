"""Runs a job from wherever its last run stopped, to the end of the input."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ...backends.checkpoint import Progress, no_progress
from ...refimpl.errors import Error
from ..engine.engine import Engine
from ..formats.lines import read_lines
from ..formats.text import reading
from .cluster import connect
from .distributed import answer_on_ray, check_on_ray
from .job import Answerer, Job
from .output import Tally, open_output
from .rows import Entry, numbered
from .version_1 import differing_row

_DOCUMENT = re.compile(r"\s*([\[{]\s*$|\[\s*\{)")  # the start of an array, or of indented JSON

Watcher = Callable[[Tally, int | None], None]  # and the number of rows in the input, unless it is a pipe


@dataclass(frozen=True)
class OnRay:
    address: str
    workers: int | None = None


def run(
    job: Job, source: Path, target: Path, ray: OnRay | None, watch: Watcher, progress: Progress = no_progress
) -> Tally:
    """Run the job. Faults in the files are refused before a model loads or a cluster starts."""
    with ExitStack() as stack:
        file = stack.enter_context(_open_input(source))
        total = None if str(source) == "-" else _count_rows(file, source)
        if ray and total is None:
            raise Error("--ray cannot read a pipe: save the requests in a file")
        entries = _entries(file, source)
        output = stack.enter_context(open_output(target, file))
        entries = output.skip_answered(job, entries)
        sample = output.unstamped.rows() if output.unstamped else None

        # A finished job loads its model too, or it would pass another model's answers off as this one's.
        if ray and total:
            pool = stack.enter_context(connect(ray.address, ray.workers, job.options.threads))
            stamp, differing = check_on_ray(job, sample, pool)
            answers = answer_on_ray(job, stamp, source, range(output.tally.rows, total), pool)
        else:
            engine = stack.enter_context(closing(Engine(job.options, progress)))
            answerer = Answerer(job, engine)
            stamp = answerer.stamp
            differing = None if sample is None else differing_row(answerer, sample)
            answers = answerer.answer(entries)
        output.begin(stamp, differing)

        watch(output.tally, total)
        for answer in stack.enter_context(closing(answers)):
            output.append(answer)
            watch(output.tally, total)
        return output.tally


def _open_input(path: Path) -> io.BufferedReader:
    with reading(path):
        return open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb")


def _count_rows(file: io.BufferedReader, path: Path) -> int | None:
    if not path.is_file():
        return None
    count = sum(1 for _ in read_lines(file))
    file.seek(0)
    return count


def _entries(file: io.BufferedReader, path: Path) -> Iterator[Entry]:
    """Return all the entries, once the first has shown that the input is JSON lines."""
    name = "standard input" if str(path) == "-" else path
    entries = numbered(read_lines(file))
    first = next(entries, None)
    if first is None:
        raise Error(f"{name} has no requests: write one JSON object on each line")
    if _DOCUMENT.match(first.line.text):  # each of its lines would fail as a row
        raise Error(f"{name} is one JSON document: write one object on each line, as `jq -c '.[]'` does")
    return chain([first], entries)
