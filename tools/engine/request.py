"""One prompt on its way to a completion. It takes logits one position at a time, and knows of no drafts."""

import secrets
from collections import deque
from collections.abc import Sequence

from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ...refimpl.sampling import penalize, random_word, sample, top_k
from ..formats.model import ModelFiles
from .params import SamplingParams
from .results import Chunk, Completion, FinishReason, Logprob, Stats
from .scoring import log_softmax
from .stops import StopFilter


class Request:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        files: ModelFiles,
        context: int,
        prediction: Sequence[int] = (),
    ) -> None:
        self.prompt, self.params, self.prediction = prompt, params, prediction
        self.tokens = list(prompt)  # and then the output
        self.limit = context if params.max_tokens is None else min(context, len(prompt) + params.max_tokens)
        self.stats = Stats(prompt_tokens=len(prompt))
        self.chunks: deque[Chunk] = deque()  # for the caller to take
        self.error: Error | None = None
        self.done = False  # a caller who has lost interest sets it too

        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self._end_tokens = frozenset() if params.ignore_eos else files.end_tokens
        self._decoder, self._stops = files.tokenizer.stream(prompt), StopFilter(params.stop)
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []
        if len(prompt) == self.limit:
            self._finish("length")

    def choose(self, logits: Floats) -> int | None:
        """The next token, given the logits after `tokens`. Unusable logits end the request instead."""
        params, position = self.params, len(self.tokens) - len(self.prompt)
        if params.changes_logits:
            penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            logits = penalize(
                logits, self.prompt, self.tokens[len(self.prompt) :], *penalties, params.logit_bias
            )
        try:
            word = random_word(self._seed, 0, position)
            return sample(logits, word, params.temperature, params.top_k, params.top_p, params.min_p)
        except Error as error:  # it is this request's alone, whoever is running the step
            self.error, self.done = error, True
            return None

    def emit(self, token: int, logits: Floats, source: str | None = None) -> None:
        if token in self._end_tokens:
            self._finish("stop")
            return
        self.tokens.append(token)
        self.stats.generated_tokens += 1
        if (count := self.params.logprobs) is not None:
            logprobs = log_softmax(logits)
            top = {int(other): float(logprobs[other]) for other in (top_k(logits, count) if count else ())}
            self._logprobs.append(Logprob(token, float(logprobs[token]), top))
        self._text.append(self._stops.push(self._decoder.push(token)))
        self.chunks.append(Chunk(self._text[-1], [token], source))
        if self._stops.stopped or len(self.tokens) == self.limit:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        self._text.append(self._stops.push(self._decoder.flush(), last=True))
        completion = Completion(
            text="".join(self._text),
            tokens=self.tokens[len(self.prompt) :],
            finish_reason="stop" if self._stops.stopped else reason,
            stats=self.stats,
            logprobs=None if self.params.logprobs is None else self._logprobs,
        )
        self.chunks.append(Chunk(self._text[-1], [], completion=completion))
        self.done = True
