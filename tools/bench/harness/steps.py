"""Times the model's step alone, with no tokenising, sampling or drafting."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any, Protocol

import numpy as np

from ....backends.checkpoint import Progress, no_progress
from ....backends.codegen.panels import packed_shape
from ....backends.contract import MAX_ROWS, Model
from ....backends.llvm.runtime.bandwidth import BandwidthMeter
from ....refimpl.kv import chain
from ....refimpl.state import step_bytes as state_bytes
from ...engine.loading import Loaded
from .timing import interleave, median_ratio, seconds, settle

REPEATS = 3  # of a short step in each round, after one that is not timed
PREFILL = 0  # stands for the prefill among the row counts


class Side(Protocol):
    name: str

    def run(self, tokens: Sequence[int], position: int, every_row: bool = False) -> object: ...


class Ours:
    name = "tritspec"

    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, tokens: Sequence[int], position: int, every_row: bool = False) -> None:
        self._model.cache.truncate(0, position)
        for first in range(0, len(tokens), MAX_ROWS):
            piece = tokens[first : first + MAX_ROWS]
            is_last = first + MAX_ROWS >= len(tokens)
            self._model.step(chain(piece, logits=len(piece) if every_row else is_last))
            self._model.cache.commit(0, range(len(piece)))


def weight_bytes(model: Model) -> int:
    """Count the weight bytes that one step reads, leaving out an embedding that is not also the head."""
    tensors = dict(model.plan.checkpoint.tensors)
    if not model.config.tied_head:
        del tensors["embedding"]
    return sum(math.prod(packed_shape(t.format, t.shape, 1)) for t in tensors.values() if len(t.shape) == 2)


def decode_bytes(model: Model, depth: int) -> int:
    return weight_bytes(model) + state_bytes(model.config.states, depth)


def measure_steps(
    loaded: Loaded,
    peers: Sequence[Side],
    depth: int,
    row_counts: Sequence[int],
    rounds: int,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Prefill `depth` tokens, then time steps of each row count after them. Figures are medians."""
    model = loaded.target
    sides = [Ours(model), *peers]
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=depth + max(row_counts)).tolist()
    meter = BandwidthMeter(loaded.threads)
    bandwidths = []
    times: dict[tuple[str, int], list[float]] = defaultdict(list)

    def time_rows(side: Side, rows: int, _round: int) -> float:
        if rows == PREFILL:
            return seconds(side.run, tokens[:depth], 0)
        step = partial(side.run, tokens[depth : depth + rows], depth, every_row=True)
        step()
        return median(seconds(step) for _ in range(REPEATS))

    for side in sides:
        side.run(tokens[:8], 0)
    for done in range(rounds):
        progress("Measuring", done, rounds)
        for rows in PREFILL, *row_counts:
            turns = {(side.name, rows): partial(time_rows, side, rows) for side in sides}
            for key, timed in interleave(turns, [done]).items():
                times[key] += timed
        settle()
        bandwidths.append(meter.measure())
    progress("Measuring", rounds, rounds)

    def figures(side: Side) -> dict[str, Any]:
        return {
            "prefill_rate": depth / median(times[side.name, PREFILL]),
            "decode_rate": 1 / median(times[side.name, 1]),
            "step_ms": {rows: 1e3 * median(times[side.name, rows]) for rows in row_counts},
        }

    def speedup(rows: int) -> float:
        """Compare us with the peer's best setting for this row count."""
        best = min((times[peer.name, rows] for peer in peers), key=median)
        return median_ratio(best, times[Ours.name, rows])

    step_bytes = decode_bytes(model, depth)
    bandwidth = max(*bandwidths, step_bytes / min(times[Ours.name, 1]))
    report = {
        "depth": depth,
        "sides": {side.name: figures(side) for side in sides},
        "step_bytes": step_bytes,
        "read_bandwidth": bandwidth,
        "bandwidth_share": step_bytes / median(times[Ours.name, 1]) / bandwidth,
    }
    if peers:
        steps = {rows: speedup(rows) for rows in row_counts}
        report["speedup"] = {"prefill": speedup(PREFILL), "decode": speedup(1), "step": steps}
    return report
