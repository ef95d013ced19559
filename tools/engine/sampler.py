"""Chooses one request's tokens from its logits."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ...refimpl.sampling import penalize, random_word
from ..formats.model import ModelFiles
from .params import SamplingParams


class Sampler:
    """Samples after `tokens`, which is the request's own list: the prompt, and then the output."""

    def __init__(
        self,
        tokens: list[int],
        params: SamplingParams,
        files: ModelFiles,
        sample_index: int,
        banned_first: Sequence[int] = (),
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
        self._banned_first = [*files.generation.banned_first, *banned_first]

    def call_id(self, index: int) -> str:
        """Name a tool call of this output. The name is repeatable under a seed, and new in every turn."""
        source = repr((self._seed, self._sample_index, self._tokens[: self._prompt_length], index))
        return "call_" + hashlib.sha256(source.encode()).hexdigest()[:24]

    def choose(
        self, logits: Floats, sample: Callable[..., int], allowed: NDArray[np.bool_] | None = None
    ) -> int:
        """Return the next token, given the logits after `tokens` and the mask of a grammar."""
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
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
            if logits.max() == -np.inf:
                raise Error("every token that the grammar allows here is banned: check logit_bias")
        word = random_word(self._seed, self._sample_index, position) if params.temperature else 0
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
            banned += self._banned_first
        if position < self._params.min_tokens:
            banned += self.end_tokens
        return banned
