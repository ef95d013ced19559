"""Guesses from llama.cpp's n-gram rule, which drafts one chain."""

from collections.abc import Sequence

from ....refimpl.acceptance import Guess
from ....refimpl.tree import Path
from ..ngram_store import NgramStore
from .drafter import Drafter, Verified

CHAIN = 16
CACHES = ("context", "dynamic", "static")


class NgramDrafter(Drafter):
    def __init__(self, store: NgramStore, prompt: Sequence[int]) -> None:
        self._session = store.start(prompt)
        self._chain = self._session.draft(CHAIN)

    def guesses(self, path: Path) -> Sequence[Guess]:
        if len(path) >= len(self._chain) or any(
            token != own.token for token, own in zip(path, self._chain, strict=False)
        ):
            return ()
        token, cache, order, count, total = self._chain[len(path)]
        evidence = "split" if count < total else "once" if count == 1 else "always"
        return [Guess(token, f"ngram {CACHES[cache]} {order} {evidence}")]

    def observe(self, step: Verified) -> None:
        if step.emitted:
            self._session.extend(step.emitted)
            self._chain = self._session.draft(CHAIN)

    def finish(self) -> None:
        self._session.finish()
