"""Drafts with a small model, on the target's threads and in its arena, as SubTernary's runtime does."""

import math
import time
from collections.abc import Sequence

from ....backends.contract import MAX_ROWS, Model, Outputs
from ....refimpl.acceptance import Guess
from ....refimpl.costs import StepCosts
from ....refimpl.kv import COMMITTED, Row, chain
from ....refimpl.tree import Path
from .drafter import Drafter, Verified, level, top_choices

SHARE_LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 0.99)
MAX_GUESSES = 8  # below one node
MIN_SHARE = 0.01
MAX_LAG = 16  # unread tokens that may share a step with the nodes


class ModelDrafter(Drafter):
    """Guesses with a draft model, but only below the nodes that `ask` has run, since each costs a step."""

    NAME = "model"
    SHIFT = 0  # the first token that the model reads

    def __init__(
        self, model: Model, costs: StepCosts, sequence: int, tokens: list[int], vocabulary: int
    ) -> None:
        self._model = model
        self._costs = costs
        self._sequence = sequence
        self._tokens = tokens
        self._vocabulary = vocabulary  # the target's; either model may have more padding ids
        self._rows: dict[Path, int] = {}  # the pending row of each node
        self._guesses: dict[Path, list[Guess]] = {}

    def guesses(self, path: Path) -> Sequence[Guess]:
        return self._guesses.get(path, ())

    def can_ask(self, path: Path) -> bool:
        return path not in self._rows

    def unread(self, length: int) -> int:
        """Count those of the first `length` tokens that the model has not read."""
        return max(0, length - self.SHIFT - self._model.cache.length(self._sequence))

    @property
    def lags(self) -> bool:
        """Tell whether the model must `read` before it can be asked."""
        return not self._rows and self.unread(len(self._tokens) - 1) > MAX_LAG

    def seconds_to_read(self) -> float:
        """Estimate the time that reading every token takes, which is infinite if they do not fit."""
        if len(self._tokens) >= self._model.cache.context:
            return math.inf
        return self.unread(len(self._tokens) - 1) * self._costs.seconds(MAX_ROWS) / MAX_ROWS

    def read(self, length: int) -> None:
        """Read one step's worth of the first `length` tokens, so that other requests never wait for long."""
        cache = self._model.cache
        first = cache.length(self._sequence)
        if rows := self._chain(min(length - self.SHIFT, first + MAX_ROWS, cache.context)):
            self._step(rows)
            cache.commit(self._sequence, range(len(rows)))

    def seconds_to_ask(self, nodes: int) -> float:
        """Estimate the time of `ask` for its nodes, which is infinite if they do not fit in the context."""
        cache = self._model.cache
        used = max(cache.used(self._sequence), len(self._tokens) - self.SHIFT - 1)
        return self._costs.seconds(nodes) if used + nodes <= cache.context else math.inf

    def ask(self, paths: Sequence[Path]) -> None:
        """Run the model on these nodes, parents first, after any real tokens that it has not read."""
        cache = self._model.cache
        sequence = self._sequence
        rows = [] if self._rows else self._chain(len(self._tokens) - self.SHIFT - 1)
        first = cache.used(sequence) - cache.length(sequence)
        for path in paths:
            parent = self._rows[path[:-1]] if path else COMMITTED + len(rows)
            self._rows[path] = first + len(rows)
            rows.append(
                Row(self._known(path[-1] if path else self._tokens[-1]), sequence, parent, logits=True)
            )

        outputs = self._step(rows)
        for path, choices in zip(paths, top_choices(outputs, MIN_SHARE), strict=True):
            self._guesses[path] = [
                Guess(token, f"{self.NAME} {level(share, SHARE_LEVELS)}")
                for token, share in choices[:MAX_GUESSES]
                if token < self._vocabulary
            ]

    def observe(self, step: Verified) -> None:
        if self._rows:
            walked = [tuple(step.emitted[:depth]) for depth in range(len(step.path))]
            self._model.cache.commit(self._sequence, [*range(self._rows[()]), *self._accepted_rows(walked)])
        self._rows = {}
        self._guesses = {}

    def _accepted_rows(self, walked: Sequence[Path]) -> list[int]:
        return [self._rows[path] for path in walked if path in self._rows]

    def _run(self, rows: list[Row]) -> Outputs:
        return self._model.step(rows)

    def _step(self, rows: list[Row]) -> Outputs:
        start = time.perf_counter()
        outputs = self._run(rows)
        self._costs.observe(len(rows), time.perf_counter() - start)
        return outputs

    def _chain(self, stop: int) -> list[Row]:
        """Make rows for the unread tokens, until the model's cache would have the length `stop`."""
        start = self._model.cache.length(self._sequence)
        tokens = self._tokens[start + self.SHIFT : stop + self.SHIFT]
        return chain([self._known(token) for token in tokens], self._sequence, logits=0)

    def _known(self, token: int) -> int:
        return token if token < self._model.config.vocabulary else 0
