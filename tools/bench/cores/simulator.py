"""Plays the thread pool's rules (`workers.py`) on imaginary cores, given what each part of a step costs."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from ....backends.codegen.call import ceil_div


class Overheads(NamedTuple):
    """What the pool itself costs, in seconds."""

    barrier: float  # from a stage's last part to the next one's first, with the fetching of its inputs
    patience: float  # from the end of a thread's own share to its first look at another's
    theft: float  # for each look at another thread's claims, whether or not it yields a part


def stage_seconds(costs: Sequence[float], speeds: Sequence[float], overheads: Overheads) -> float:
    """Time one stage, from the cost of each part on a core of speed 1, and the speed of each core.

    Here the second core finishes its share at 2, waits until 3, and has stolen the third part by 4.

    >>> stage_seconds([2, 3, 4, 1, 1], [1, 1], Overheads(barrier=0.5, patience=1, theft=1))
    8.5
    """
    threads = len(speeds)
    bounds = [ceil_div(len(costs) * thread, threads) for thread in range(threads + 1)]
    shares = [range(bounds[thread], bounds[thread + 1]) for thread in range(threads)]
    unclaimed = list(shares)
    left = len(costs)
    end = 0.0
    claims = [(0.0, thread, 0) for thread in range(threads)]  # (when, by whom, the shares that it has left)
    while left:
        now, thread, visited = heapq.heappop(claims)
        owner = (thread - visited) % threads
        if unclaimed[owner]:
            parts = unclaimed[owner]
            part, unclaimed[owner] = (parts[-1], parts[:-1]) if visited else (parts[0], parts[1:])
            now += costs[part] / speeds[thread]
            end = max(end, now)
            left -= 1
        else:
            now += 0 if visited else overheads.patience
            visited += 1
        if visited and shares[(thread - visited) % threads]:
            now += overheads.theft
        heapq.heappush(claims, (now, thread, visited))
    return end + overheads.barrier
