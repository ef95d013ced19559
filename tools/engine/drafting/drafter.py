"""Defines a drafter, which cannot change the output but only how soon that comes."""

import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....backends.contract import Outputs
from ....refimpl.acceptance import Guess
from ....refimpl.tree import Path, Tree


class Verified(NamedTuple):
    """Describes one sequence's part in a step that has just been committed."""

    position: int  # of its first row
    kept: list[int]  # the rows that were committed, which index `outputs.hidden`
    tree: Tree | None  # None in the middle of a prompt
    path: list[int]  # the accepted nodes, which index `outputs.logits` and `outputs.top`
    emitted: list[int]
    outputs: Outputs


class Drafter(ABC):
    """Guesses the next tokens of one request."""

    @abstractmethod
    def guesses(self, path: Path) -> Sequence[Guess]:
        """Guess what may follow the request's tokens and then `path`.

        A path's parent is always asked first.
        """

    @abstractmethod
    def observe(self, step: Verified) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Save whatever should outlive the request, which has ended."""


def level(value: float, edges: Sequence[float]) -> int:
    """Return the band that a confidence is in. Each band is a cue with a weight of its own."""
    return bisect(edges, value)


def top_choices(outputs: Outputs) -> Iterator[list[tuple[int, float]]]:
    """Yield each row's likeliest tokens, with their shares of the probability among just those.

    A step leaves the CPU's caches cold, and then a few floats are quicker in Python than in NumPy.
    """
    for row, tokens in enumerate(outputs.top.tolist()):
        logits = [outputs.logits.item(row, token) for token in tokens]
        odds = [math.exp(logit - logits[0]) for logit in logits]
        total = sum(odds)
        yield [(token, odd / total) for token, odd in zip(tokens, odds, strict=True)]
