"""Drive a backend's n-gram caches and the reference's with the same calls, and compare every answer."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ...backends.contract import Backend
from ...backends.ngram import ReferenceCaches, ngram_caches
from ...backends.ngram_table import PAD, PAIR_WORDS, Pairs, combine, tabulate
from ...refimpl.ngram import MAX_COUNT, MAX_ORDER, STATIC_ORDER
from .check import Watch, check_machine, unwatched

VOCABULARY = 4  # so few tokens that keys recur, counts tie and the three caches disagree
CONTEXTS = 2

_contexts = st.integers(0, CONTEXTS - 1)
_limits = st.integers(0, 9)
_texts = st.lists(st.integers(0, VOCABULARY), max_size=40)  # a model may emit an id that no file holds


@st.composite
def _pairs(draw: st.DrawFn) -> Pairs:
    """Up to 100 pairs, in any order and with repeats. Those of the static order are the most common."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    pairs = rng.integers(VOCABULARY, size=(draw(st.sampled_from([0, 1, 10, 30, 100])), PAIR_WORDS))
    orders = rng.choice([STATIC_ORDER, *range(1, MAX_ORDER + 1)], size=(len(pairs), 1))
    pairs[:, :MAX_ORDER][np.arange(MAX_ORDER) >= orders] = PAD
    counts = draw(st.sampled_from([(1,), (1, 2, 3), (1, 33, 100, 101), (1, MAX_COUNT // 2, MAX_COUNT)]))
    pairs[:, -1] = rng.choice(counts, size=len(pairs))
    return pairs.astype(np.int32)


class NgramMachine(RuleBasedStateMachine):
    backend: Backend

    @initialize(static=_pairs(), dynamic=_pairs())
    def open(self, static: Pairs, dynamic: Pairs) -> None:
        table = tabulate(combine(static), VOCABULARY)
        self.sides = ngram_caches(self.backend, table), ReferenceCaches(table)
        self.contexts = [[caches.start() for caches in self.sides] for _ in range(CONTEXTS)]
        self.add(dynamic)

    @rule(pairs=_pairs())
    def add(self, pairs: Pairs) -> None:
        for caches in self.sides:
            caches.add(pairs)

    @rule()
    def clear(self) -> None:
        for caches in self.sides:
            caches.clear()

    @rule(which=_contexts, tokens=_texts)
    def extend(self, which: int, tokens: list[int]) -> None:
        for context in self.contexts[which]:
            context.extend(tokens)

    @rule(which=_contexts, text=_texts, limit=_limits)
    def replay(self, which: int, text: list[int], limit: int) -> None:
        _agree("NGRAM-7", *(context.replay(text, limit) for context in self.contexts[which]))

    @rule(which=_contexts, tokens=_texts, limit=_limits)
    def write(self, which: int, tokens: list[int], limit: int) -> None:
        for token in tokens:
            self.extend(which, [token])
            _agree("NGRAM-6", *(context.draft(limit) for context in self.contexts[which]))

    @rule(which=_contexts)
    def finish(self, which: int) -> None:
        for context in self.contexts[which]:
            context.finish()

    @invariant()
    def same_state(self) -> None:
        _agree("NGRAM-3", *((caches.size(), sorted(caches.pairs().tolist())) for caches in self.sides))
        for contexts in self.contexts:
            _agree("NGRAM-6", *(context.draft(4) for context in contexts))


def check_ngram(backend: Backend, examples: int = 50, shrink: bool = True, watch: Watch = unwatched) -> None:
    """Raise an AssertionError unless the caches act as the reference does. Shrinking can take a minute."""
    check_machine(type("NgramMachine", (NgramMachine,), {"backend": backend}), examples, shrink, watch)


def _agree(clause: str, *answers: object) -> None:
    got, expected = answers
    if got != expected:
        raise AssertionError(f"{clause}: got {got}, not {expected}")
