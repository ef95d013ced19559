"""A drafter whose guesses depend on no model and no timing."""

import random

import tiny_models

from tritspec.refimpl.acceptance import Guess
from tritspec.tools.engine.drafting.drafter import Drafter

VOCABULARY = len(tiny_models.TOKENS)


class Scripted(Drafter):
    """It knows the plain answer, and guesses it, avoids it, or scatters guesses around it."""

    def __init__(self, request, answer, kind):
        self.request, self.answer, self.kind, self.random = request, answer, kind, random.Random(0)

    def guesses(self, path):
        position = len(self.request.tokens) - len(self.request.prompt) + len(path)
        truth = [*self.answer, tiny_models.END, *[7] * 99][position]
        wrong = [(truth + self.random.randrange(1, VOCABULARY)) % VOCABULARY for _ in range(2)]
        tokens = {"perfect": [truth], "wrong": wrong, "random": self.random.sample([truth, *wrong], 2)}[
            self.kind
        ]
        return [Guess(token, "model scripted") for token in tokens]

    def observe(self, step):
        pass
