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
MAX_GUESSES = 5  # below one node
MIN_SHARE = 0.02
MAX_LAG = 32  # tokens that the draft model may leave unread until it is next asked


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

    def seconds_to_ask(self, paths: Sequence[Path]) -> float:
        """Estimate the time of `ask`, which is infinite if the nodes do not fit in the model's context."""
        used = self._model.cache.used(self._sequence)
        rows = len(paths) + max(0, len(self._tokens) - self.SHIFT - 1 - used)
        fits = rows <= MAX_ROWS and used + rows <= self._model.cache.context
        return self._costs.seconds(rows) if fits else math.inf

    def ask(self, paths: Sequence[Path]) -> None:
        """Run the model on these nodes, parents first, after any real tokens that it has not read."""
        cache = self._model.cache
        sequence = self._sequence
        rows = [] if self._rows else self._unread(len(self._tokens) - self.SHIFT - 1)
        first = cache.used(sequence) - cache.length(sequence)
        for path in paths:
            parent = self._rows[path[:-1]] if path else COMMITTED + len(rows)
            self._rows[path] = first + len(rows)
            rows.append(
                Row(self._known(path[-1] if path else self._tokens[-1]), sequence, parent, logits=True)
            )

        outputs = self._step(rows)
        for path, choices in zip(paths, top_choices(outputs), strict=True):
            self._guesses[path] = [
                Guess(token, f"{self.NAME} {level(share, SHARE_LEVELS)}")
                for token, share in choices[:MAX_GUESSES]
                if share >= MIN_SHARE and token < self._vocabulary
            ]

    def observe(self, step: Verified) -> None:
        cache = self._model.cache
        sequence = self._sequence
        if step.tree and self._rows:
            walked = [step.tree.paths[node] for node in step.path]
            cache.commit(sequence, [*range(self._rows[()]), *self._accepted_rows(walked)])
        self._rows = {}
        self._guesses = {}

        # Keeping up with the prompt makes it part of the prefill, and not of the first draft.
        stop = min(step.position + len(step.kept) - self.SHIFT, cache.context)
        behind = 0 if len(step.kept) > len(step.path) else MAX_LAG
        while stop - cache.length(sequence) > behind:
            rows = self._unread(min(stop, cache.length(sequence) + MAX_ROWS))
            self._step(rows)
            cache.commit(sequence, range(len(rows)))

    def _accepted_rows(self, walked: Sequence[Path]) -> list[int]:
        return [self._rows[path] for path in walked if path in self._rows]

    def _run(self, rows: list[Row]) -> Outputs:
        return self._model.step(rows)

    def _step(self, rows: list[Row]) -> Outputs:
        start = time.perf_counter()
        outputs = self._run(rows)
        self._costs.observe(len(rows), time.perf_counter() - start)
        return outputs

    def _unread(self, stop: int) -> list[Row]:
        tokens = self._tokens[self._model.cache.length(self._sequence) + self.SHIFT : stop + self.SHIFT]
        return chain([self._known(token) for token in tokens], self._sequence, logits=0)

    def _known(self, token: int) -> int:
        return token if token < self._model.config.vocabulary else 0
