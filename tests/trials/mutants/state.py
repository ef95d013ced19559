"""Faults in the two kinds of state that a backend may keep: the KV cache and the n-gram caches."""

import numpy as np

from tritspec.backends.contract import Backend
from tritspec.backends.eager import EagerModel
from tritspec.backends.ngram import ReferenceCaches
from tritspec.refimpl.kv import KVCache

from .kernels import Mutant


def kv_fault(rng):
    page = rng.choice([16, 32, 64, 128, 256, 1024])
    bits = rng.choice([8, 12, 15])
    few = rng.choice([2, 4, 8, 16, 32])

    class LosesMovesBetweenPages(KVCache):
        def _move(self, sequence, source, destination):
            if source // page == destination // page:
                super()._move(sequence, source, destination)

    class MovesWithANarrowIndex(KVCache):
        def _move(self, sequence, source, destination):
            super()._move(sequence, source % 2**bits, destination)

    class MovesFewRows(KVCache):
        def _move(self, sequence, source, destination):
            if destination - self.length(sequence) < few:
                super()._move(sequence, source, destination)

    class MovesInFewSequences(KVCache):
        def _move(self, sequence, source, destination):
            super()._move(sequence, source if sequence < few else destination, destination)

    class TruncatesToAPage(KVCache):
        def truncate(self, sequence, length):
            super().truncate(sequence, length)
            if length and length % page == 0:  # the last page is freed while it is still full
                for slots in self._slots[sequence].values():
                    slots[-1] = np.zeros_like(slots[-1])

    class RestoresWholePages(KVCache):
        def _copy_in(self, sequence, snapshot):
            snapshot = snapshot.copy()
            snapshot[:, :, max(page, snapshot.shape[2] // page * page) :] = 0
            super()._copy_in(sequence, snapshot)

    class RewritesWithANarrowIndex(KVCache):
        def write(self, sequence, layer, key, value, slot=None):
            is_rewrite = slot is not None and slot < self.length(sequence)
            super().write(sequence, layer, key, value, slot % 2**bits if is_rewrite else slot)

    description, cache = rng.choice(
        [
            (f"a commit moves no row between pages of {page}", LosesMovesBetweenPages),
            (f"a commit's slot index has {bits} bits", MovesWithANarrowIndex),
            (f"a commit moves only the first {few} rows of its path", MovesFewRows),
            (f"a commit moves rows only in the first {few} sequences", MovesInFewSequences),
            (f"a truncation to a whole page of {page} frees that page", TruncatesToAPage),
            (f"a restore loses the tail after pages of {page}", RestoresWholePages),
            (f"a rewrite's slot index has {bits} bits", RewritesWithANarrowIndex),
        ]
    )

    def loader(plans, threads, progress):
        model = EagerModel(plans[0], Backend("numpy"), progress)
        model.cache = cache(model.plan.context)
        return [model]

    return Mutant(description, Backend("mutant", loader=loader), ("machine/kv", "tree/*"))


def ngram_fault(rng):
    bits = rng.choice([8, 15, 16])
    size = rng.choice([64, 256, 1024, 4096, 16384])
    few = rng.choice([4, 8, 16])

    def narrow_counts(pairs):
        return np.column_stack([pairs[:, :-1], pairs[:, -1].clip(max=2**bits - 1)])

    description, faults = rng.choice(
        [
            (f"an added count saturates at {bits} bits", {"add": narrow_counts}),
            (f"only {size} pairs are added at once", {"add": lambda pairs: pairs[:size]}),
            (f"a token has {bits} bits", {"extend": lambda tokens: [each % 2**bits for each in tokens]}),
            (f"only {size} tokens are read at once", {"extend": lambda tokens: tokens[:size]}),
            (f"a draft has at most {few} tokens", {"draft": lambda limit: min(limit, few)}),
        ]
    )

    def spoilt(target):
        for name, fault in faults.items():
            if method := getattr(target, name, None):
                setattr(target, name, lambda given, method=method, fault=fault: method(fault(given)))
        return target

    class Caches(ReferenceCaches):
        def start(self):
            return spoilt(super().start())

    backend = Backend("mutant", ngram_caches=lambda static: spoilt(Caches(static)))
    return Mutant(description, backend, ("machine/ngram",))
