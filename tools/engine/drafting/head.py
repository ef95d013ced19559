"""Drafts with a checkpoint's own multi-token head, which reads the target's hidden states."""

from collections.abc import Sequence

import numpy as np

from ....backends.contract import Model, Outputs
from ....refimpl.arithmetic import Floats
from ....refimpl.costs import StepCosts
from ....refimpl.kv import Row
from ....refimpl.norm import rms_norm
from ....refimpl.tree import Path
from .drafter import Verified
from .model import MAX_LAG, ModelDrafter


class HeadDrafter(ModelDrafter):
    """Runs the head as a draft model whose row i has token i + 1, and the hidden state that chose it.

    Below the root the target has no such state yet, so the head's own stands in for it.
    """

    NAME = "head"
    SHIFT = 1

    def __init__(
        self, head: Model, target: Model, costs: StepCosts, sequence: int, tokens: list[int]
    ) -> None:
        super().__init__(head, costs, sequence, tokens, target.config.vocabulary)
        width = target.config.width
        self._gain = np.asarray(target.plan.checkpoint.tensors["output_norm"].read(0, width))
        self._true: dict[int, Floats] = {}  # the target's states, by position, that the head has not read
        self._own: dict[int, Floats] = {}  # by pending row
        self._unknown = np.zeros(
            width, np.float32
        )  # at the end of a reused prefix; a draft need not be exact

    def can_ask(self, path: Path) -> bool:
        return super().can_ask(path) and (not path or path[:-1] in self._rows)

    def observe(self, step: Verified) -> None:
        states = rms_norm(step.outputs.hidden[-1][step.kept], self._gain, self._model.config.norm_epsilon)
        self._true |= enumerate(states, step.position)
        super().observe(step)
        # The head is cheap and the states are large, so it keeps up whether or not it will be asked.
        length = step.position + len(step.kept)
        if len(step.kept) > len(step.path) or self.unread(length) > MAX_LAG:
            while self.unread(min(length, self._model.cache.context)):
                self.read(length)
        read = self._model.cache.length(self._sequence)
        self._true = {position: state for position, state in self._true.items() if position >= read}

    def _accepted_rows(self, walked: Sequence[Path]) -> list[int]:
        """Keep only the root. The others will be read again, with the target's own states."""
        return [self._rows[()]]

    def _run(self, rows: list[Row]) -> Outputs:
        cache = self._model.cache
        length = cache.length(self._sequence)
        first = cache.used(self._sequence) - length
        root = self._rows.get((), len(rows))
        hidden = [
            self._own[row.parent] if index > root else self._true.get(length + index, self._unknown)
            for index, row in enumerate(rows, first)
        ]
        outputs = self._model.step(rows, hidden=np.array(hidden))
        self._own |= enumerate(outputs.hidden[0].copy(), first)
        return outputs
