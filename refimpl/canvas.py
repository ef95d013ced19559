"""The text that a diffusion model works on, and the questions that a decoder may ask about it."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from .arithmetic import Floats


class State(Enum):
    """What may still happen to a position (spec CANVAS-1)."""

    INVISIBLE = "a mask"
    DRAFT = "filled before its block's turn, and then masked again"
    VISIBLE = "filled, and open to revision"
    STABLE = "final"


class Pass(NamedTuple):
    """One run of a mask predictor. Every row sees every position (spec CANVAS-2)."""

    tokens: tuple[int, ...]  # the whole text
    rows: tuple[int, ...]  # the positions to compute; the others keep the keys and values that they had
    wanted: tuple[int, ...]  # the rows whose logits are needed


class Predictor(Protocol):
    """RoBERTa, LLaDA, Dream or a script. Both methods give logits [wanted, vocabulary]."""

    def predict(self, question: Pass) -> Floats:
        """The dense path. The rows' keys and values replace those in the cache."""

    def revisit(self, question: Pass) -> Callable[[], Floats]:
        """The sparse path. It works on a copy of the cache as it is now, so its answer can wait."""


class Canvas:
    def __init__(self, tokens: Sequence[int], mask: int) -> None:
        self.tokens, self.mask = list(tokens), mask
        self.states = [State.INVISIBLE if token == mask else State.STABLE for token in tokens]
        self.cached: Sequence[int] = tuple(tokens)  # the text that the last dense pass saw

    def where(self, state: State, within: range | None = None) -> list[int]:
        """The positions in a state. The prompt starts out stable (spec CANVAS-1).

        >>> canvas = Canvas([5, 0, 6, 0], mask=0)
        >>> canvas.where(State.STABLE), canvas.where(State.INVISIBLE, range(2, 4))
        ([0, 2], [3])
        """
        return [p for p in (range(len(self.tokens)) if within is None else within) if self.states[p] is state]

    def write(self, position: int, token: int, state: State) -> None:
        assert self.states[position] is not State.STABLE
        self.tokens[position], self.states[position] = token, state

    def changed(self) -> list[int]:
        """The positions whose tokens the cache has not seen."""
        return [p for p, token in enumerate(self.tokens) if token != self.cached[p]]

    def hiding(self, positions: Iterable[int]) -> tuple[int, ...]:
        """The text with these positions masked."""
        hidden = set(positions)
        return tuple(self.mask if p in hidden else token for p, token in enumerate(self.tokens))

    def ask(self, wanted: Sequence[int], rows: Iterable[int] = ()) -> Pass:
        """A pass for the logits of `wanted`, which it masks. It also computes `rows` (spec CANVAS-2).

        The cache is never trusted for a token that has changed, or for a draft:

        >>> canvas = Canvas([5, 0, 6, 0, 7], mask=0)
        >>> canvas.write(1, 9, State.STABLE)
        >>> canvas.ask(wanted=[3])
        Pass(tokens=(5, 9, 6, 0, 7), rows=(1, 3), wanted=(3,))
        """
        computed = {*rows, *wanted, *self.changed(), *self.where(State.DRAFT)}
        return Pass(self.hiding(wanted), tuple(sorted(computed)), tuple(wanted))
