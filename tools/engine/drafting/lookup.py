"""Copy from the user's prediction, or from the sequence's own past."""

from collections.abc import Sequence

import numpy as np

from ....refimpl.acceptance import Guess
from ....refimpl.arithmetic import Floats
from ....refimpl.lookup import align, best_alignment
from ....refimpl.tree import Path
from .drafter import Drafter, Verified, level

SCORE_LEVELS = (0.3, 0.6, 1.0, 1.01, 1.5, 2.0, 2.8, 3.5, 4.5, 6.0, 7.5, 9.0)
FAINTEST, ON_TRACK = 0.2, 3.0
WARM_UP = 32  # tokens of the prompt; older ones would add under 4% to a score


class LookupDrafter(Drafter):
    def __init__(self, name: str, text: Sequence[int], scores: Floats, grows: bool) -> None:
        self._name, self._text, self._grows = name, np.array(text, np.int32), grows
        self._scores: dict[Path, Floats] = {(): scores}
        self._cursor = 0

    @classmethod
    def of_prediction(cls, prediction: Sequence[int]) -> "LookupDrafter":
        scores = np.zeros(len(prediction), np.float32)
        scores[0] = ON_TRACK
        return cls("prediction", prediction, scores, grows=False)

    @classmethod
    def of_history(cls, prompt: Sequence[int]) -> "LookupDrafter":
        start = max(1, len(prompt) - WARM_UP)
        drafter = cls("lookup", prompt[:start], np.zeros(start, np.float32), grows=True)
        drafter._advance(prompt[start:])
        return drafter

    def guesses(self, path: Path) -> Sequence[Guess]:
        if path not in self._scores:
            self._scores[path] = align(self._scores[path[:-1]], self._text, path[-1])
        scores = self._scores[path]
        best = best_alignment(scores, self._cursor)
        if (score := float(scores[best])) < FAINTEST:
            return ()
        return [Guess(int(self._text[best]), f"{self._name} {level(score, SCORE_LEVELS)}")]

    def observe(self, step: Verified) -> None:
        self._advance(step.emitted)

    def _advance(self, tokens: Sequence[int]) -> None:
        scores = self._scores[()]
        for token in tokens:
            if self._grows:
                self._text = np.append(self._text, np.int32(token))
            scores = align(scores, self._text, token)
            if scores[best := int(scores.argmax())] >= ON_TRACK:
                self._cursor = best
        self._scores = {(): scores}
