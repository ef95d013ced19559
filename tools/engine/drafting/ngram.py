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
    def __init__(self, store: NgramStore, prompt: Sequence[int], vocabulary: int) -> None:
        self._session = store.start(prompt)
        self._vocabulary = vocabulary
        self._chain: list[Drafted] = []

    def guesses(self, path: Path) -> Sequence[Guess]:
        if len(path) >= len(self._chain):  # most trees end early, so the chain grows only as needed
            self._chain = self._session.draft(len(path) + AHEAD)
        if len(path) >= len(self._chain) or path != tuple(own.token for own in self._chain[: len(path)]):
            return ()
        token, cache, order, count, total = self._chain[len(path)]
        evidence = "split" if count < total else "once" if count == 1 else "always"
        # A file's tokens are the tokenizer's, of which a model may lack the last few.
        return [Guess(token, f"ngram {CACHES[cache]} {order} {evidence}")] if token < self._vocabulary else ()

    def observe(self, step: Verified) -> None:
        self._session.extend(step.emitted)
        self._chain = []

    def finish(self) -> None:
        self._session.finish()
