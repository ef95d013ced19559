"""What drafters carry from one request to the next, kept apart for each scope.

A good draft saves rows, and that shows in the time taken. So a table that one client's text filled would
tell another about that text.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ....refimpl.acceptance import Weights
from ..ngram.dynamic import DYNAMIC_LIMIT
from ..ngram.store import NgramStore
from ..scheduling.origin import LOCAL, Origin
from .recycled import TABLE_LIMIT, Table
from .settings import DraftSettings

MAX_SCOPES = 64


@dataclass(frozen=True)
class Learnt:
    """One scope's tables."""

    ngrams: NgramStore | None
    weights: dict[bool, Weights]  # by whether a request is greedy, since guesses fare worse under sampling
    recycled: Table = field(default_factory=dict)


class Scopes:
    """All scopes together keep to the limits of one. The least recently used are dropped for that."""

    def __init__(self, ngrams: NgramStore | None) -> None:
        self._ngrams = ngrams
        self._learnt: dict[Hashable, Learnt] = {}  # least recently used first

    def of(self, origin: Origin, settings: DraftSettings) -> Learnt:
        learnt = self._learnt.pop(origin.scope, None) or self._new(origin, settings)
        if not origin.private:
            self._learnt[origin.scope] = learnt
        return learnt

    def trim(self) -> None:
        while len(self._learnt) > 1 and self._over_limit():
            del self._learnt[next(iter(self._learnt))]

    def _new(self, origin: Origin, settings: DraftSettings) -> Learnt:
        ngrams = self._ngrams
        if ngrams and origin.scope is not LOCAL.scope:
            ngrams = ngrams.for_scope()
        if origin.private and ngrams is self._ngrams:  # a dynamic file, which serves every scope
            ngrams = None
        return Learnt(ngrams, defaultdict(settings.priors))

    def _over_limit(self) -> bool:
        tables = self._learnt.values()
        own_ngrams = [
            learnt.ngrams for learnt in tables if learnt.ngrams and learnt.ngrams is not self._ngrams
        ]
        return (
            len(tables) > MAX_SCOPES
            or sum(len(learnt.recycled) for learnt in tables) > TABLE_LIMIT
            or sum(store.size() for store in own_ngrams) > DYNAMIC_LIMIT
        )
