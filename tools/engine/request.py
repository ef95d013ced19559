"""One prompt on its way to a completion. It takes logits one position at a time, and knows of no drafts."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ...refimpl.sampling import penalize, random_word
from ..formats.model import ModelFiles
from .overlap import common_length, common_subsequence_length
from .params import SamplingParams
from .results import Chunk, Completion, FinishReason, Logprob, Stats
from .scoring import logprob
from .stops import StopFilter


class Request:
    """`stream` tells apart the samples of one seed. `score_prompt` asks for `prompt_logprobs`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        files: ModelFiles,
        context: int,
        prediction: Sequence[int] = (),
        stream: int = 0,
        score_prompt: bool = False,
    ) -> None:
        self.prompt = prompt  # what drafters start from; if the request resumes, it takes in the output
        self.params, self.prediction = params, prediction
        self.tokens = list(prompt)  # and then the output
        self.limit = context if params.max_tokens is None else min(context, len(prompt) + params.max_tokens)
        self.stats = Stats(prompt_tokens=len(prompt))
        self.chunks: deque[Chunk] = deque()  # for the caller to take
        self.prompt_logprobs: list[Logprob] = []  # of each token but the first; whole before the first chunk
        self.end_logprob: Logprob | None = None  # of the end token, which is not part of the output
        self.error: Error | None = None
        self.completion: Completion | None = None
        self.done = False  # with a completion, with an error, or with neither if it was cancelled

        self._start, self._to_score = len(prompt), len(prompt) - 1 if score_prompt else 0
        self._in_prompt, self._in_output = set(prompt), Counter[int]()  # so that penalties reread neither
        self._seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self._stream, self._created = stream, time.perf_counter()
        self._end_tokens = frozenset() if params.ignore_eos else files.end_tokens
        self._decoder, self._stops = files.tokenizer.stream(prompt), StopFilter(params.stop)
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []
        if len(prompt) == self.limit and not self.scoring:
            self._finish("length")

    @property
    def scoring(self) -> bool:
        """Whether it still needs the logits of its prompt's rows."""
        return len(self.prompt_logprobs) < self._to_score

    def cancel(self) -> None:
        """Any thread may. The request has no rows in any later step."""
        self.done = True

    def fail(self, error: Error) -> None:
        if not self.done:
            self.error, self.done = error, True

    def shares_with(self, other: "Request") -> int:
        """How many rows it can skip after `other`. The last always runs, because its logits are needed."""
        shared = min(common_length(self.tokens, other.tokens), len(self.tokens) - 1)
        if self.scoring:  # a row's score is that of the token after it, and only `other` can have kept it
            scored = other._to_score if other.params.logprobs == self.params.logprobs else 0
            return max(0, min(shared - 1, scored))
        return shared

    def start(self, last: "Request | None", cached: int) -> None:
        """Begin, or resume, in a sequence where `last` has left the first `cached` rows."""
        if self.scoring:
            self.prompt_logprobs = last.prompt_logprobs[:cached] if last else []
        if not self.stats.prefill_seconds:
            self.stats.cached_tokens, self.stats.queue_seconds = cached, time.perf_counter() - self._created
        self.prompt = list(self.tokens)

    def score(self, position: int, logits: Floats) -> None:
        """Take the logits of a row of the prompt. After an interrupted step, a row may come again."""
        scored = logprob(logits, self.tokens[position + 1], self.params.logprobs or 0)
        self.prompt_logprobs[position:] = [scored]
        if len(self.tokens) == self.limit and not self.scoring:
            self._finish("length")

    def choose(self, logits: Floats, sample: Callable[..., int]) -> int | None:
        """The next token, given the logits after `tokens`. Unusable logits end the request instead."""
        params, start = self.params, self._start
        if params.changes_logits:
            penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            logits = penalize(logits, self._in_prompt, self._in_output, *penalties, params.logit_bias)
        try:
            word = random_word(self._seed, self._stream, len(self.tokens) - start)
            return sample(logits, word, params.temperature, params.top_k, params.top_p, params.min_p)
        except Error as error:  # it is this request's alone, whoever is running the step
            self.fail(error)
            return None

    def emit(self, token: int, logits: Floats, source: str | None = None) -> None:
        scored = None if self.params.logprobs is None else [logprob(logits, token, self.params.logprobs)]
        if token in self._end_tokens:
            self.end_logprob = scored[0] if scored else None
            self._finish("stop")
            return
        self.tokens.append(token)
        self._in_output[token] += 1
        self.stats.generated_tokens += 1
        self._logprobs += scored or []
        self._text.append(self._stops.push(self._decoder.push(token)))
        self.chunks.append(Chunk(self._text[-1], [token], source, logprobs=scored))
        if self._stops.stopped or len(self.tokens) == self.limit:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        output = self.tokens[self._start :]
        if self.prediction:  # counted from the result, since what was drafted depends on timing
            self.stats.accepted_prediction_tokens = found = common_subsequence_length(output, self.prediction)
            self.stats.rejected_prediction_tokens = len(self.prediction) - found
        self._text.append(self._stops.push(self._decoder.flush(), last=True))
        self.completion = Completion(
            text="".join(self._text),
            tokens=output,
            finish_reason="stop" if self._stops.stopped else reason,
            stats=self.stats,
            logprobs=None if self.params.logprobs is None else self._logprobs,
        )
        self.chunks.append(Chunk(self._text[-1], [], completion=self.completion))
        self.done = True
