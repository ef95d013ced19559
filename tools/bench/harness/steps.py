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
from ....refimpl.decoder import TABLES
from ....refimpl.experts import STACKS
from ....refimpl.kv import chain
from ....refimpl.models.mixture import MixtureConfig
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


class Onward:
    """Runs a side whose recurrent state cannot be cut back: each step after a prompt follows the last."""

    def __init__(self, side: Side) -> None:
        self.name = side.name
        self._side = side
        self._end = 0

    def run(self, tokens: Sequence[int], position: int, every_row: bool = False) -> None:
        position = max(position, self._end) if position else 0
        self._side.run(tokens, position, every_row)
        self._end = position + len(tokens)


def steps_context(depth: int, row_counts: Sequence[int]) -> int:
    """Count the positions that `measure_steps` needs, if no step can be taken back."""
    return depth + (1 + REPEATS) * sum(row_counts)


def weight_bytes(model: Model) -> int:
    """Count the weight bytes that one row reads: its own experts, and no table that it only looks up."""
    config = model.config
    looked_up = set(TABLES) - ({"embedding"} if config.tied_head else set())
    total = 0
    for name, tensor in model.plan.checkpoint.tensors.items():
        if len(tensor.shape) == 2 and name not in looked_up:
            size = math.prod(packed_shape(tensor.format, tensor.shape, 1))
            if isinstance(config, MixtureConfig) and name.endswith(STACKS):
                size = size * config.experts_used // config.experts
            total += size
    return total


def decode_bytes(model: Model, depth: int) -> int:
    return weight_bytes(model) + state_bytes(model.plan.states, depth)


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
    sides = [Onward(side) if model.cache.recurs else side for side in (Ours(model), *peers)]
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
