"""How long a context, and how many requests at once, a memory budget has room for."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from ...backends.contract import ModelPlan, Streamer

PAGE = 64  # slots; a sequence's keys and values cost whole pages (spec MEMORY-4)
SHORTEST_CONTEXT = 256  # that is chosen for a user who names none


def fit_to_budget(
    streamer: Streamer,
    budget: int,
    plans: Sequence[ModelPlan],
    threads: int,
    chosen_context: int | None,
    requests: int,
) -> tuple[list[ModelPlan], int]:
    """The plans of a target and its draft model with as many pages as fit, and the requests that share them.

    If even the shortest context does not fit, these are its plans, for `load_models` to refuse.
    """
    target, *drafts = plans
    capacity = target.capacity or target.sequences * target.context

    def at_once(pages: int) -> int:
        return min(requests, 1 + pages // 3)

    def with_room(pages: int) -> list[ModelPlan]:
        # One request may fill every page. Several may each leave most of one empty, so they get fewer slots.
        context, shared = min(target.context, PAGE * pages), PAGE * (pages - at_once(pages) + 1)
        # A draft model holds the same tokens, and may try more nodes than its target then verifies.
        mirrored = PAGE * (pages + at_once(pages))
        return [
            replace(target, context=context, capacity=min(capacity, context + shared), reserved=PAGE * pages),
            *(replace(draft, context=min(draft.context, context), reserved=mirrored) for draft in drafts),
        ]

    fewest = -(-min(target.context, chosen_context or SHORTEST_CONTEXT) // PAGE)
    more = range(fewest + 1, capacity // PAGE + target.sequences + 1)
    pages = fewest + bisect_right(more, budget, key=lambda pages: streamer.least(with_room(pages), threads))
    return with_room(pages), at_once(pages)
