"""The n-gram caches of one model: the files behind them, and a session for each request."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ...backends.contract import Backend
from ...backends.ngram import NgramCaches, ngram_caches
from ...backends.ngram_table import COUNT, combine, empty_table
from ...refimpl.errors import Error
from ...refimpl.ngram import Drafted
from ..formats.ngram import CacheFile, unusable, write_cache
from ..formats.ngram_file import Stamp
from ..formats.tokenizer import Tokenizer

DYNAMIC_LIMIT = 1_000_000  # pairs

File = str | os.PathLike[str] | None


class NgramStore:
    """One thread at a time may use a store and its sessions."""

    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, static: File = None, dynamic: File = None
    ) -> None:
        self._tokenizer, self._changed, self._llama_cpp = tokenizer, False, False
        self._path = None if dynamic is None else _absolute(dynamic)
        if static is None:
            self.caches = ngram_caches(backend, empty_table())
        else:
            self.caches = _with_static(backend, CacheFile(_absolute(static), Stamp.of(tokenizer)))
        if self._path and os.path.exists(self._path):
            self._load(CacheFile(self._path, Stamp.of(tokenizer)))
        elif self._path and not os.access(self._path.parent, os.W_OK):
            raise Error(f"cannot create {self._path}: name a file in a folder that exists and is writable")

    def start(self, prompt: Sequence[int]) -> "NgramSession":
        session = NgramSession(self)
        session.extend(prompt)
        return session

    def save(self) -> None:
        """Write the dynamic cache, in the format that its file had, if it has a file and has changed."""
        if self._path and self._changed:
            stamp, pairs = Stamp.of(self._tokenizer), self.caches.pairs()
            known = (pairs[:, :COUNT] < stamp.vocabulary).all(axis=1)  # a model can emit padding ids
            write_cache(self._path, [combine(pairs[known])], stamp, self._llama_cpp)
            self._changed = False

    def _load(self, file: CacheFile) -> None:
        self._llama_cpp = file.llama_cpp
        for pairs in file.blocks():
            self.caches.add(pairs)

    def _make_room(self) -> None:
        """Age a dynamic cache that is over its limit (spec NGRAM-8)."""
        if self.caches.size() > DYNAMIC_LIMIT:
            pairs = self.caches.pairs()
            while len(pairs) > DYNAMIC_LIMIT // 2:
                pairs[:, COUNT] //= 2
                pairs = pairs[pairs[:, COUNT] > 0]
            logging.getLogger("tritspec").info(
                "the dynamic n-gram cache is full; keeping %d pairs", len(pairs)
            )
            self.caches.clear()
            self.caches.add(pairs)


class NgramSession:
    """One request's history and context cache."""

    def __init__(self, store: NgramStore) -> None:
        self._store, self._context, self._length = store, store.caches.start(), 0

    def extend(self, tokens: Sequence[int]) -> None:
        self._context.extend(tokens)
        self._length += len(tokens)

    def draft(self, limit: int) -> list[Drafted]:
        return self._context.draft(limit)

    def finish(self) -> None:
        """Merge the context cache into the dynamic one, and forget the history."""
        if self._length > 1:  # one token makes no pair
            self._store._make_room()
            self._store._changed = True
        self._context.finish()
        self._length = 0


def _with_static(backend: Backend, file: CacheFile) -> NgramCaches:
    table = file.table()
    try:
        return ngram_caches(backend, table)
    except Error as reason:  # from a backend that reads the whole table
        raise unusable(file.path, reason) from None


def _absolute(file: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(file)).absolute()
