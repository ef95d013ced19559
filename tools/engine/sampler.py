"""Chooses one request's tokens from its logits."""

import secrets
from collections import Counter
from collections.abc import Callable

import numpy as np

from ...refimpl.arithmetic import Floats
from ...refimpl.sampling import penalize, random_word
from ..formats.model import ModelFiles
from .params import SamplingParams


class Sampler:
    """Samples after `tokens`, which is the request's own list: the prompt, and then the output."""

    def __init__(
        self, tokens: list[int], params: SamplingParams, files: ModelFiles, sample_index: int
    ) -> None:
        self._tokens = tokens
        self._params = params
        self._prompt_length = len(tokens)
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self._sample_index = sample_index
        # These two spare the penalties a pass over the history.
        self._in_prompt = set(tokens) if params.repetition_penalty != 1 else set()
        self._in_output = Counter[int]()

        self.end_tokens = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else files.end_tokens
        )
        self._generation = files.generation

    def choose(self, logits: Floats, sample: Callable[..., int]) -> int:
        """Return the next token, given the logits after `tokens`."""
        params = self._params
        position = len(self._tokens) - self._prompt_length
        banned = self._banned(position)
        if params.logit_bias or banned:
            biased, amounts = params.bias_arrays
            logits = logits.copy()
            logits[biased] += amounts
            logits[banned] = -np.inf
        if params.penalizes:
            penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            logits = penalize(logits, self._in_prompt, self._in_output, *penalties)
        word = random_word(self._seed, self._sample_index, position)
        token = sample(logits, word, params.temperature, params.top_k, params.top_p, params.min_p)
        self._in_output[token] += 1
        return token

    def _banned(self, position: int) -> list[int]:
        """List the tokens that the model's own settings or `min_tokens` rule out here."""
        tokens = self._tokens
        banned = [
            words[-1]
            for words in self._generation.banned
            if len(words) == 1 or tuple(tokens[1 - len(words) :]) == words[:-1]
        ]
        if position == 0:
            banned += self._generation.banned_first
        if position < self._params.min_tokens:
            banned += self.end_tokens
        return banned
