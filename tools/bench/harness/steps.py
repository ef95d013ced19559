"""The speed of the model's step alone: no tokenising, sampling or drafting."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any, Protocol

import numpy as np

from ....backends.checkpoint import Progress, no_progress
from ....backends.codegen.panels import packed_shape
from ....backends.contract import MAX_ROWS, Model
from ....backends.llvm.runtime.bandwidth import BandwidthMeter
from ....refimpl.kv import chain
from ...engine.loading import Loaded, kv_bytes

REPEATS = 3  # of a short step in each round, after one that is not timed
SETTLE_SECONDS = 0.03  # for the threads of the side that just ran to stop spinning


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
            piece, last = tokens[first : first + MAX_ROWS], first + MAX_ROWS >= len(tokens)
            self._model.step(chain(piece, logits=len(piece) if every_row else last))
            self._model.cache.commit(0, range(len(piece)))


def seconds(side: Side, tokens: Sequence[int], position: int, every_row: bool = False) -> float:
    start = time.perf_counter()
    side.run(tokens, position, every_row)
    return time.perf_counter() - start


def weight_bytes(model: Model) -> int:
    """What one step reads. An embedding table that is not also the head gives up only a row."""
    tensors = dict(model.plan.checkpoint.tensors)
    if not model.config.tied_head:
        del tensors["embedding"]
    return sum(math.prod(packed_shape(t.format, t.shape, 1)) for t in tensors.values() if len(t.shape) == 2)


def measure_steps(
    loaded: Loaded,
    peers: Sequence[Side],
    depth: int,
    row_counts: Sequence[int],
    rounds: int,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Prefill `depth` tokens, then time steps of each row count after them. Figures are medians."""
    model, sides = loaded.target, [Ours(loaded.target), *peers]
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=depth + max(row_counts)).tolist()
    meter, bandwidths = BandwidthMeter(loaded.threads), []
    times: dict[tuple[str, int], list[float]] = defaultdict(list)  # the prefill is under 0 rows

    for side in sides:
        side.run(tokens[:8], 0)
    for done in range(rounds):
        progress("Measuring", done, rounds)
        for side in sides:
            time.sleep(SETTLE_SECONDS)
            times[side.name, 0].append(seconds(side, tokens[:depth], 0))
        for rows in row_counts:
            for side in sides:
                time.sleep(SETTLE_SECONDS)
                _, *timed = (
                    seconds(side, tokens[depth : depth + rows], depth, True) for _ in range(1 + REPEATS)
                )
                times[side.name, rows].append(median(timed))
        time.sleep(SETTLE_SECONDS)
        bandwidths.append(meter.measure())
    progress("Measuring", rounds, rounds)

    def figures(side: Side) -> dict[str, Any]:
        return {
            "prefill_rate": depth / median(times[side.name, 0]),
            "decode_rate": 1 / median(times[side.name, 1]),
            "step_ms": {rows: 1e3 * median(times[side.name, rows]) for rows in row_counts},
        }

    def speedup(rows: int) -> float:
        """Against the peer's better setting for this figure, pairing the times of each round."""
        best = min((times[peer.name, rows] for peer in peers), key=median)
        return median(theirs / ours for theirs, ours in zip(best, times[Ours.name, rows], strict=True))

    step_bytes = weight_bytes(model) + depth * kv_bytes(model.config)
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
        report["speedup"] = {"prefill": speedup(0), "decode": speedup(1), "step": steps}
    return report
