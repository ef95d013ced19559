"""What a drafter is. It cannot change the output, only how soon that comes."""

import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....backends.contract import Outputs
from ....refimpl.acceptance import Guess
from ....refimpl.tree import Path, Tree


class Verified(NamedTuple):
    """One sequence's part in a step that has just been committed."""

    position: int  # of its first row
    kept: list[int]  # the rows that were committed, which index `outputs.hidden`
    tree: Tree | None  # None in the middle of a prompt
    path: list[int]  # the accepted nodes, which index `outputs.logits` and `outputs.top`
    emitted: list[int]
    outputs: Outputs


class Drafter(ABC):
    """Guesses for one request."""

    @abstractmethod
    def guesses(self, path: Path) -> Sequence[Guess]:
        """What may follow the request's tokens and then `path`. A path's parent is always asked first."""

    @abstractmethod
    def observe(self, step: Verified) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """The request is over."""


def level(value: float, edges: Sequence[float]) -> int:
    """Which band a measure of confidence is in. Each band is a cue with a weight of its own."""
    return bisect(edges, value)


def top_choices(outputs: Outputs) -> Iterator[list[tuple[int, float]]]:
    """Each row's likeliest tokens, with their shares of the probability among just those.

    A step leaves the CPU's caches cold, and then a few floats are quicker in Python than in NumPy.
    """
    for row, tokens in enumerate(outputs.top.tolist()):
        logits = [outputs.logits.item(row, token) for token in tokens]
        odds = [math.exp(logit - logits[0]) for logit in logits]
        total = sum(odds)
        yield [(token, odd / total) for token, odd in zip(tokens, odds, strict=True)]
