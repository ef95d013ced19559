"""How likely each guess is to be right, learnt from the guesses that were.

These numbers steer only which rows a step verifies. They never decide a token, so plain floats will do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEARNING_RATE = 0.04
UNKNOWN = -1.0  # the weight of a cue that has never been seen

Weights = dict[str, float]


class Guess(NamedTuple):
    token: int
    cue: str  # the drafter and how sure it is, such as "ngram context 3"


def chances(guesses: Sequence[Guess], weights: Weights) -> dict[int, float]:
    """A softmax over the guessed tokens and "none of them", whose score is 0 (spec PLAN-1).

    A token's score is the sum of its cues' weights, so drafters that agree add up, and rivals compete.

    >>> chances([Guess(5, "a"), Guess(5, "b"), Guess(6, "c")], {"a": 1.0, "b": math.log(2) - 1, "c": 0.0})
    {5: 0.5, 6: 0.25}
    """
    scores: dict[int, float] = {}
    for token, cue in guesses:
        scores[token] = scores.get(token, 0.0) + weights.get(cue, UNKNOWN)
    odds = {token: math.exp(min(score, 30.0)) for token, score in scores.items()}
    total = 1 + sum(odds.values())
    return {token: odd / total for token, odd in odds.items()}


def learn(guesses: Sequence[Guess], truth: int, weights: Weights, rate: float = LEARNING_RATE) -> None:
    """One step of gradient descent on the log loss. Even an unverified guess teaches (spec PLAN-2).

    >>> weights = {"right": 0.0, "wrong": 0.0}
    >>> learn([Guess(5, "right"), Guess(6, "wrong")], truth=5, weights=weights, rate=3)
    >>> {cue: round(weight, 6) for cue, weight in weights.items()}
    {'right': 2.0, 'wrong': -1.0}
    """
    expected = chances(guesses, weights)
    for token, cue in guesses:
        weights[cue] = weights.get(cue, UNKNOWN) + rate * ((token == truth) - expected[token])
