"""What a drafter is. It cannot change the output, only how soon that comes."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


def top_choices(outputs: Outputs) -> list[list[tuple[int, float]]]:
    """Each row's likeliest tokens, with their shares of the probability among just those."""
    logits = outputs.logits[np.arange(len(outputs.top))[:, None], outputs.top]
    with np.errstate(invalid="ignore"):
        odds = np.exp(logits - logits[:, :1])
        shares = odds / odds.sum(axis=1, keepdims=True)
    return [list(zip(*row, strict=True)) for row in zip(outputs.top.tolist(), shares.tolist(), strict=True)]
