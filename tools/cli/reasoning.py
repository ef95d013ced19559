"""Shows a model's reasoning on standard error, so that standard output holds only the answer."""

import sys

from ..engine.results import Chunk
from .terminal import printable, wants_colour


class ReasoningPrinter:
    def __init__(self) -> None:
        self._dimmed = wants_colour(sys.stderr)
        self._is_open = False

    def show(self, chunk: Chunk) -> None:
        """Print a chunk's reasoning, and a blank line once that is over."""
        if chunk.reasoning:
            text = printable(chunk.reasoning)
            print(f"\x1b[2m{text}\x1b[0m" if self._dimmed else text, end="", file=sys.stderr, flush=True)
            self._is_open = True
        if self._is_open and (chunk.text or chunk.completion):
            print("\n", file=sys.stderr, flush=True)
            self._is_open = False
