"""AdaPLD (Liu et al., 2026): find the place in the past that is most like now, and reuse what came next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .arithmetic import Floats
from .tree import Path


@dataclass(frozen=True)
class Settings:
    """The paper's method, with numbers that we chose by replay: see docs/speculation.md."""

    depth: float = 0.7  # the layer whose states rank anchors, as a share of the model's layers
    threshold: float = 0.5  # the embedding cosine that the fallback needs; above 1, there is no fallback
    copy_length: int = 16
    branches: int = 4
    confident: float = 0.5  # the state cosine that a successor needs


class Memory(Protocol):
    """What is known about positions 0 to t. The newest token, at t, has not been through the model yet."""

    @property
    def tokens(self) -> NDArray[np.int32]:
        """[t + 1]"""

    def token_cosines(self, token: int) -> Floats:
        """Between the token's embedding and those of positions 0 to t - 1."""

    def state_cosines(self, positions: NDArray[np.intp], other: int) -> Floats:
        """Between the hidden states at `positions` and the one at `other`."""

    def top(self, position: int) -> list[int]:
        """The tokens that the model thought likeliest to follow this position, best first."""


class Anchor(NamedTuple):
    position: int
    lexical: bool  # whether it holds the very token that was looked for
    similarity: float


def find_anchor(memory: Memory, token: int, before: int, threshold: float) -> Anchor | None:
    """The past position that holds `token`, or else one like it, and that was led up to most like `before`.

    (spec ADAPLD-1) The token has no hidden state yet, so the states one position earlier are compared.
    """
    positions = 1 + np.flatnonzero(memory.tokens[1:-1] == token)
    lexical = len(positions) > 0
    if not lexical and threshold <= 1:
        positions = 1 + np.flatnonzero(memory.token_cosines(token)[1:] > threshold)
    if not len(positions):
        return None
    similarities = memory.state_cosines(positions - 1, before)
    best = len(positions) - 1 - int(similarities[::-1].argmax())  # of equals, the latest
    return Anchor(int(positions[best]), lexical, float(similarities[best]))


class Draft(NamedTuple):
    anchor: Anchor
    copy: Path  # what followed the anchor
    branches: list[int]  # what the model thought might follow it
    successor: Callable[[int], int | None]  # of a branch; most branches are never extended, so it is lazy


def draft(memory: Memory, settings: Settings) -> Draft | None:
    """The copy path, the branches and their successors (spec ADAPLD-2).

    Token 5 has come twice before. The states say that now is like the first time:

    >>> class Toy:
    ...     tokens = np.int32([0, 5, 6, 7, 5, 8, 9, 5])
    ...     def state_cosines(self, positions, other): return np.float32(positions % 2 == other % 2)
    ...     def top(self, position): return [6, 8]
    >>> found = draft(Toy(), Settings(copy_length=2, confident=0))
    >>> found.anchor.position, found.copy, found.branches, found.successor(8)
    (1, (6, 7), [6, 8], 9)
    """
    tokens = memory.tokens
    anchor = find_anchor(memory, int(tokens[-1]), len(tokens) - 2, settings.threshold)
    if anchor is None:
        return None
    following = tokens[anchor.position + 1 :][: settings.copy_length if anchor.lexical else 0]
    branches = memory.top(anchor.position)[: settings.branches] if settings.branches else []

    def successor(branch: int) -> int | None:
        # The state before a branch would be the newest token's. The anchor's stands in for it.
        found = find_anchor(memory, branch, anchor.position, settings.threshold)
        return int(tokens[found.position + 1]) if found and found.similarity >= settings.confident else None

    return Draft(anchor, tuple(following.tolist()), branches, successor)
