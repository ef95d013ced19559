"""Guesses by llama.cpp's n-gram rule, which drafts one chain."""

from collections.abc import Sequence

from ....refimpl.acceptance import Guess
from ....refimpl.ngram import Drafted
from ....refimpl.tree import Path
from ..ngram.store import NgramStore
from .drafter import Drafter, Verified

AHEAD = 4
CACHES = ("context", "dynamic", "static")


class NgramDrafter(Drafter):
    """Follows `tokens`, which is the request's own list, and reads the new ones when it is next asked."""

    def __init__(self, store: NgramStore, tokens: list[int], vocabulary: int) -> None:
        self._session = store.start(tokens)
        self._tokens = tokens
        self._followed = len(tokens)
        self._vocabulary = vocabulary
        self._chain: list[Drafted] = []
        self._drafted: Path = ()
        self._asked = 0  # for a chain of this length; a shorter one has ended

    def guesses(self, path: Path) -> Sequence[Guess]:
        depth = len(path)
        if depth >= self._asked == len(self._chain) and path[: self._asked] == self._drafted:
            self._catch_up()
            self._asked = depth + AHEAD  # most trees end early, so the chain grows only as needed
            self._chain = self._session.draft(self._asked)
            self._drafted = tuple([own.token for own in self._chain])
        if depth >= len(self._chain) or path != self._drafted[:depth]:
            return ()
        token, cache, order, count, total = self._chain[depth]
        evidence = "split" if count < total else "once" if count == 1 else "always"
        # A file's tokens are the tokenizer's, of which a model may lack the last few.
        return [Guess(token, f"ngram {CACHES[cache]} {order} {evidence}")] if token < self._vocabulary else ()

    def observe(self, step: Verified) -> None:
        self._chain = []
        self._drafted = ()
        self._asked = 0

    def finish(self) -> None:
        self._catch_up()
        self._session.finish()

    def _catch_up(self) -> None:
        if new := self._tokens[self._followed :]:
            self._session.extend(new)
            self._followed += len(new)
