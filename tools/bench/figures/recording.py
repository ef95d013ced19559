"""Record greedy generations, and play them back as a model that answers at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backends.contract import MAX_ROWS, Model, Outputs
from ....refimpl.arithmetic import Floats
from ....refimpl.kv import COMMITTED, Ledger, Row, chain


class Trace(NamedTuple):
    """Holds one model's outputs at each position of a text."""

    states: Floats  # [positions, taps, width]
    top: NDArray[np.int32]  # [positions, TOP_K]
    top_logits: Floats


@dataclass(frozen=True)
class Recording:
    task: str
    prompt: list[int]
    tokens: list[int]  # the prompt and the output
    target: Trace
    draft: Trace


def trace(model: Model, tokens: Sequence[int]) -> Trace:
    parts = []
    model.cache.truncate(0, 0)
    for first in range(0, len(tokens), MAX_ROWS):
        piece = tokens[first : first + MAX_ROWS]
        logits, top, hidden = model.step(chain(piece, logits=len(piece)))
        states = np.stack(hidden, axis=1) if hidden else np.zeros((len(piece), 1, 1), np.float32)
        parts.append(Trace(states, top.copy(), np.take_along_axis(logits, top, axis=1)))
        model.cache.commit(0, range(len(piece)))
    return Trace(*map(np.concatenate, zip(*parts, strict=True)))


class Playback(Model):
    """Gives the rows on the recorded text their recorded outputs.

    Other rows were never computed. They get NaN, which drafters learn nothing from, or with `stand_ins`
    another position's outputs, so that a draft model cannot tell that it has gone wrong.
    """

    tokens: list[int]
    trace: Trace

    def __init__(self, real: Model, tap: int = 0, stand_ins: bool = False) -> None:
        super().__init__(real.plan, Ledger(real.plan.context))
        self._real = real
        self._tap = tap
        self._stand_ins = stand_ins
        self._on_text: dict[int, bool] = {COMMITTED: True}  # for each pending row
        self.head_calls = 0

    def _step(self, rows: Sequence[Row]) -> Outputs:
        positions = []
        right = []
        for row, place in zip(rows, self.cache.place(rows), strict=True):
            right.append(self._on_text[row.parent] and self.tokens[place.position :][:1] == [row.token])
            self._on_text[place.slot - self.cache.length(row.sequence)] = right[-1]
            positions.append(place.position if right[-1] else len(self.tokens) - 1 - row.token % 16)
        wanted = [i for i, row in enumerate(rows) if row.logits]
        outputs = self._outputs([positions[i] for i in wanted])
        outputs.logits[[not (right[i] or self._stand_ins) for i in wanted]] = np.nan
        ranking = self.trace.states[positions, self._tap]
        final = np.broadcast_to(np.array(positions, np.float32)[:, None], ranking.shape)  # for `_head`
        return outputs._replace(hidden=(ranking, final))

    def _head(self, hidden: Floats) -> Outputs:
        self.head_calls += 1
        return self._outputs([int(position) for position in hidden[:, 0]])

    def _embed(self, tokens: NDArray[np.int32]) -> Floats:
        return self._real.embed(tokens.tolist())

    def _outputs(self, positions: list[int]) -> Outputs:
        top = self.trace.top[positions]
        logits = np.full((len(positions), self.config.vocabulary), -1e9, np.float32)
        np.put_along_axis(logits, top, self.trace.top_logits[positions], axis=1)
        return Outputs(logits, top)
