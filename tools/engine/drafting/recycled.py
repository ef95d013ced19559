"""Recycles tokens (Luo et al., 2024): what the model ranked highly after a token, it may choose later."""

from collections.abc import Sequence

from ....refimpl.acceptance import Guess
from ....refimpl.tree import Path
from .drafter import Drafter, Verified, level, top_choices

SHARE_LEVELS = (0.1, 0.2, 0.4, 0.7, 0.9, 0.98)
MAX_GUESSES = 3
MIN_SHARE = 0.03
TABLE_LIMIT = 1 << 15  # entries, of about 600 bytes; the oldest half then goes

# From the last one or two tokens, to the top tokens that followed them and each one's level.
Table = dict[tuple[int, ...], list[tuple[int, int]]]


class RecycledDrafter(Drafter):
    """Guesses from a table of every verified row, rejected ones too. The table outlives the request."""

    def __init__(self, table: Table, prompt: Sequence[int]) -> None:
        self._table = table
        self._last = tuple(prompt[-2:])
        self._runners_up: list[Guess] = []

    def guesses(self, path: Path) -> Sequence[Guess]:
        guesses = [] if path else list(self._runners_up)
        for order in 2, 1:
            if choices := self._table.get((*self._last, *path)[-order:]):
                return guesses + [Guess(token, f"recycled {order} {band}") for token, band in choices]
        return guesses

    def observe(self, step: Verified) -> None:
        if step.tree is None:
            return
        rows = [
            [(token, level(share, SHARE_LEVELS)) for token, share in row[:MAX_GUESSES] if share >= MIN_SHARE]
            for row in top_choices(step.outputs)
        ]
        for node in sorted(range(len(rows)), key=step.path.__contains__):  # accepted rows have the last word
            pair = (*self._last, *step.tree.paths[node])[-2:]
            if rows[node]:
                self._table[pair] = self._table[pair[-1:]] = rows[node]
        if len(self._table) > TABLE_LIMIT:
            for key in list(self._table)[: TABLE_LIMIT // 2]:
                del self._table[key]

        # A token that nearly came now often comes next instead (LogitSpec, Liu et al., 2025).
        self._last = (*self._last, *step.emitted)[-2:]
        nearly = rows[step.path[-1]]
        self._runners_up = [
            Guess(token, f"recycled late {band}") for token, band in nearly if token != self._last[-1]
        ]
