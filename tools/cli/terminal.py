"""Progress bars on standard error, and text and reports on standard output."""

import json
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.25  # a task that ends sooner shows no bar
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters spelt out, so that text from a model or a file cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class ProgressBars:
    """A `Progress` that draws one task at a time. Where there is no terminal, it only names slow tasks."""

    def __init__(self) -> None:
        self._task, self._since, self._shown = "", 0.0, False
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, task: str, done: int, total: int) -> None:
        if task != self._task:
            self.clear()
            self._task, self._since = task, time.monotonic()
        if done >= total:
            self.clear()
            return
        if not self._shown and time.monotonic() - self._since >= QUIET_SECONDS:
            self._show(printable(task))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def _show(self, task: str) -> None:
        self._shown = True
        if not sys.stderr.isatty():
            print(f"{task}...", file=sys.stderr)
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        self._bar = Progress(
            console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
        )
        self._bar.add_task(escape(task))
        self._bar.start()

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._task, self._shown, self._bar = "", False, None


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(report, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(printable(f"{name:<{width}}  {value}"))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is aligned to the left, and the figures to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())
