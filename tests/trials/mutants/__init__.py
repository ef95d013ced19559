"""Faulty backends, each made by one random mutation of a right one.

A fault's sizes come from what kernels use and what real models reach, never from the kit's own sweep.
"""

import random

from . import arithmetic, indices, stale, state

KINDS = {
    "tile edge": indices.tile_edge,
    "narrow index": indices.narrow_index,
    "lost tail": indices.lost_tail,
    "early saturation": arithmetic.early_saturation,
    "reordered sum": arithmetic.reordered_sum,
    "stale buffer": stale.stale_buffer,
    "KV cache": state.kv_fault,
    "n-gram cache": state.ngram_fault,
}
ROUND = [*list(KINDS)[:6] * 3, "KV cache", "n-gram cache"]


def mutant(seed, number):
    """The kind, and the `Mutant`."""
    kind = ROUND[number % len(ROUND)]
    rng = random.Random(f"{seed} {number}")
    while (made := KINDS[kind](rng)) is None:
        pass
    return kind, made
