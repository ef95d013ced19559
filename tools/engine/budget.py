"""Finds how long a context, and how many requests at once, a memory budget has room for."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from ...backends.contract import ModelPlan, Streamer
from ...refimpl.memory import PAGE, aligned

SHORTEST_CONTEXT = 256  # that is chosen for a user who names none


def fit_to_budget(
    streamer: Streamer,
    budget: int,
    plans: Sequence[ModelPlan],
    threads: int,
    chosen_context: int | None,
    requests: int,
) -> tuple[list[ModelPlan], int]:
    """Give a target's and its draft model's plans as many pages as fit, and count the requests at once.

    If even the shortest context does not fit, these are its plans, for `load_models` to refuse.
    """
    target, *drafts = plans
    capacity = target.capacity or target.sequences * target.context
    fewest = aligned(min(target.context, chosen_context or SHORTEST_CONTEXT), PAGE) // PAGE

    def at_once(pages: int) -> int:
        """Count the requests that can share the pages, of which an eighth is kept for half-empty ones."""
        wanted = max(pages // 8, pages - aligned(target.context, PAGE) // PAGE)
        return min(requests, 1 + min(wanted, pages - fewest))

    def with_room(pages: int) -> list[ModelPlan]:
        shared = PAGE * (pages + 1 - at_once(pages))
        context = min(target.context, shared)
        # A draft model holds the same tokens, and may try more nodes than its target then verifies.
        mirrored = PAGE * (pages + at_once(pages))
        return [
            replace(target, context=context, capacity=min(capacity, context + shared), reserved=PAGE * pages),
            *(replace(draft, context=min(draft.context, context), reserved=mirrored) for draft in drafts),
        ]

    more = range(fewest + 1, capacity // PAGE + target.sequences + 1)
    pages = fewest + bisect_right(more, budget, key=lambda pages: streamer.least(with_room(pages), threads))
    return with_room(pages), at_once(pages)
