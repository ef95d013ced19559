"""Makes a loaded model the reference's `Predictor`, whatever its family and backend."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from statistics import median

import numpy as np

from ...backends.contract import MAX_ROWS, Model
from ...refimpl.arithmetic import Floats, Halves
from ...refimpl.canvas import Pass
from ...refimpl.kv import Row, chain
from ...refimpl.window import RowCosts

SEQUENCES = 2
DENSE, SPARSE = range(SEQUENCES)
MEASURED_ROWS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class ModelPredictor:
    """Predicts with a model. `beside` is a second copy for the sparse path, and the thread that runs it.

    Each model has SEQUENCES sequences, and taps its last layer.
    """

    def __init__(
        self,
        model: Model,
        shifted: bool,
        barred: Collection[int],
        beside: tuple[Model, Executor] | None = None,
    ) -> None:
        self._model = model
        self._shifted = shifted
        self._beside = beside
        self._barred = np.array(sorted(barred), np.intp)

    def predict(self, question: Pass) -> Floats:
        return self._run(self._model, DENSE, question)

    def revisit(self, question: Pass) -> Callable[[], Floats]:
        snapshot = self._model.cache.snapshot(DENSE)
        if self._beside is None:
            return lambda: self._revisit(self._model, snapshot, question)
        model, thread = self._beside
        return thread.submit(self._revisit, model, snapshot, question).result

    def positions(self, question: Pass) -> list[int]:
        """Return the rows that a pass really computes."""
        return sorted({*question.rows, *self._sources(question)})

    def measure_row_costs(self, token: int, rounds: int = 3) -> RowCosts:
        """Measure the milliseconds of a pass whose rows all want logits."""
        sizes = [rows for rows in MEASURED_ROWS if rows <= self._model.plan.context]
        times: dict[int, list[float]] = {rows: [] for rows in sizes}
        for rows in sizes * rounds:
            everything = tuple(range(rows))
            start = time.perf_counter()
            self.predict(Pass((token,) * rows, everything, everything))
            times[rows].append(1000 * (time.perf_counter() - start))
        return tuple((rows, float(f"{median(times[rows]):.3g}")) for rows in sizes)

    def _sources(self, question: Pass) -> list[int]:
        """Return the row that predicts each wanted position (spec CANVAS-3)."""
        return [max(0, position - self._shifted) for position in question.wanted]

    def _revisit(self, model: Model, snapshot: Halves, question: Pass) -> Floats:
        model.cache.restore(SPARSE, snapshot)
        return self._run(model, SPARSE, question)

    def _run(self, model: Model, sequence: int, question: Pass) -> Floats:
        tokens = question.tokens
        positions = self.positions(question)
        length = len(question.tokens)
        if len(positions) == length:
            model.cache.truncate(sequence, 0)
            rows = [row._replace(visible=length) for row in chain(tokens, sequence, logits=0)]
        else:
            rows = [Row(tokens[p], sequence, visible=length, rewrites=p) for p in positions]
        [states] = model.step(rows).hidden
        model.cache.commit(sequence, range(length - model.cache.length(sequence)))

        # The head runs apart, since a step gives the logits of only so many rows.
        wanted = states[np.searchsorted(positions, self._sources(question))]
        logits = np.empty((len(wanted), model.config.vocabulary), np.float32)
        for first in range(0, len(wanted), MAX_ROWS):
            logits[first : first + MAX_ROWS] = model.head(wanted[first : first + MAX_ROWS]).logits
        logits[:, self._barred] = -np.inf
        return logits
