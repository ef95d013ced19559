"""Copy from the user's prediction, or from the sequence's own past."""

from collections.abc import Sequence

import numpy as np

from ....refimpl.acceptance import Guess
from ....refimpl.arithmetic import Floats
from ....refimpl.lookup import align, best_alignment
from ....refimpl.tree import Path
from .drafter import Drafter, Verified, level

SCORE_LEVELS = (0.3, 0.6, 1.0, 1.01, 1.5, 2.0, 2.8, 3.5, 4.5, 6.0, 7.5, 9.0)
MIN_SCORE = 0.2
ON_TRACK = 3.0
WARM_UP = 32  # tokens of the prompt; older ones would add under 4% to a score


class LookupDrafter(Drafter):
    """Copies from the place in `text` that best matches the output. `text` may be a list that grows."""

    def __init__(self, name: str, text: Sequence[int], scores: Floats) -> None:
        self._name = name
        self._source = text
        self._text = np.array(text, np.int32)
        self._scores: dict[Path, Floats] = {(): scores}
        self._cursor = 0

    @classmethod
    def of_prediction(cls, prediction: Sequence[int]) -> "LookupDrafter":
        scores = np.zeros(len(prediction), np.float32)
        scores[0] = ON_TRACK
        return cls("prediction", prediction, scores)

    @classmethod
    def of_history(cls, tokens: list[int]) -> "LookupDrafter":
        start = max(1, len(tokens) - WARM_UP)
        drafter = cls("lookup", tokens, np.zeros(start, np.float32))
        drafter._advance(tokens[start:])
        return drafter

    def guesses(self, path: Path) -> Sequence[Guess]:
        if path not in self._scores:
            self._scores[path] = align(self._scores[path[:-1]], self._text, path[-1])
        best = best_alignment(self._scores[path], self._cursor)
        score = self._scores[path].item(best)
        if score >= ON_TRACK and not path:
            self._cursor = best
        if score < MIN_SCORE:
            return ()
        return [Guess(self._source[best], f"{self._name} {level(score, SCORE_LEVELS)}")]

    def observe(self, step: Verified) -> None:
        self._advance(step.emitted)

    def _advance(self, tokens: Sequence[int]) -> None:
        if new := self._source[len(self._text) :]:
            self._text = np.concatenate([self._text, np.array(new, np.int32)])
        scores = self._scores[()]
        for token in tokens:  # a text that has grown is taken in one token at a time
            scores = align(scores, self._text[: len(scores) + 1], token)
        self._scores = {(): scores}
