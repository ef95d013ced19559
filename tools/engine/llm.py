"""The Python interface."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...backends.checkpoint import Progress, no_progress
from ...backends.contract import MAX_ROWS
from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ...refimpl.kv import chain
from . import scoring
from .loading import SEQUENCES, Location, load
from .params import SamplingParams, require_whole
from .request import Request
from .results import Chunk, Completion

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_SCORING_SEQUENCE = SEQUENCES  # the scheduler has those below it


class LLM:
    """A loaded model. Threads may share one, and their requests then share its steps.

    docs/python.md describes each argument.
    """

    def __init__(
        self,
        model: Location,
        quant: str | None = None,
        inputs: str = "int8",
        backend: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        draft: str = "auto",
        draft_model: Location | None = None,
        ngram_static: Location | None = None,
        ngram_dynamic: Location | None = None,
        memory_budget: int | str | None = None,
        *,
        progress: Progress = no_progress,
    ) -> None:
        if memory_budget is not None:
            raise Error("memory_budget is not supported: weights are always held in memory")
        self._loaded = load(
            model,
            quant,
            backend,
            threads,
            context,
            draft,
            draft_model,
            ngram_static,
            ngram_dynamic,
            progress,
            inputs,
        )
        self._files, self._model, self._progress = self._loaded.files, self._loaded.target, progress
        self._scheduler = self._loaded.scheduler(range(SEQUENCES), progress=progress)
        self._stepping, self._scoring = threading.Lock(), threading.Lock()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._model.plan.context

    @property
    def has_chat_template(self) -> bool:
        return self._files.chat_template is not None

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would use: after BOS if the model has one, and with control tokens."""
        if not isinstance(text, str):
            raise Error(f"text must be a string, not {type(text).__name__}")
        return self._files.tokenizer.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        tokens = self._checked(ids)
        return self._files.tokenizer.decode(tokens[tokens[:1] == [self._files.tokenizer.bos] :])

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, prediction: Prompt | None = None
    ) -> Completion:
        """Continue a text or a list of ids, with no chat template."""
        return self._complete([self._request(self._ids(prompt), params, prediction)])[0]

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, prediction: Prompt | None = None
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        return self._complete([self._request(self._chat_ids(messages), params, prediction)])[0]

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        prediction: Prompt | None = None,
    ) -> Iterator[Chunk]:
        """Chunks, as their tokens are committed. Closing the iterator cancels the request."""
        return self._chunks(self._request(self._any_ids(prompt_or_messages), params, prediction), submit=True)

    def generate_many(
        self,
        prompts: Iterable[Prompt | Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Run the prompts side by side. Each gets exactly the completion that it would get alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise Error("generate_many takes a list of prompts; for one prompt, use generate")
        ids = [self._any_ids(prompt) for prompt in prompts]
        each = params if isinstance(params, Sequence) else [params] * len(ids)
        if len(each) != len(ids):
            raise Error(f"there are {len(ids)} prompts but {len(each)} SamplingParams: give one, or one each")
        return self._complete([self._request(*pair) for pair in zip(ids, each, strict=True)])

    def logits(self, ids: Sequence[int]) -> Floats:
        """float32 [len(ids), vocabulary]: row i scores the token after ids[i]."""
        tokens = self._checked(ids)
        logits, done = np.empty((len(tokens), self._model.config.vocabulary), np.float32), 0
        for block in self._score(tokens, 0):
            logits[done : done + len(block)] = block
            done += len(block)
        return logits

    def perplexity(self, text: str, window: int = 512, chunks: int | None = None) -> scoring.Perplexity:
        """Over whole windows of the text, or the first `chunks` of them, as llama.cpp measures it."""
        require_whole("the window", window, 4, self.context)
        if chunks is not None:
            require_whole("chunks", chunks, 1)
        tokenizer = self._files.tokenizer
        ids = tokenizer.encode(text, parse_special=False)
        return scoring.perplexity(self._score, ids, window, chunks, tokenizer.bos, self._progress)

    def _score(self, ids: Sequence[int], first: int) -> Iterator[Floats]:
        self._check_length(ids)
        cache = self._model.cache
        with self._scoring:
            try:
                for start in range(0, len(ids), MAX_ROWS):
                    tokens = ids[start : start + MAX_ROWS]
                    with self._stepping:
                        outputs = self._model.step(
                            chain(tokens, _SCORING_SEQUENCE, start + len(tokens) - first)
                        )
                        cache.commit(_SCORING_SEQUENCE, range(len(tokens)))
                        logits = outputs.logits.copy()
                    yield logits
            finally:
                with self._stepping:
                    cache.truncate(_SCORING_SEQUENCE, 0)

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        self._scheduler.waiting.extend(requests)
        try:
            chunks = (chunk for request in requests for chunk in self._chunks(request, submit=False))
            return [chunk.completion for chunk in chunks if chunk.completion]
        finally:
            for request in requests:
                request.done = True

    def _chunks(self, request: Request, submit: bool) -> Iterator[Chunk]:
        """Whoever is waiting for a token runs the next step, for everyone."""
        if submit:
            self._scheduler.waiting.append(request)
        try:
            while True:
                with self._stepping:
                    if not request.chunks and not request.done:
                        self._scheduler.step()
                    if done := request.done:
                        self._save_ngrams()
                while request.chunks:
                    yield request.chunks.popleft()
                if done:
                    break
        finally:
            request.done = True
        if request.error:
            raise request.error

    def _save_ngrams(self) -> None:
        try:
            if self._loaded.ngrams and self._scheduler.idle:
                self._loaded.ngrams.save()
        except Error as reason:  # the answer is worth more than the cache
            logging.getLogger("tritspec").warning("%s", reason)

    def _request(
        self, ids: list[int], params: SamplingParams | None, prediction: Prompt | None = None
    ) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise Error(f"params must be a SamplingParams, not {type(params).__name__}")
        if not ids:
            raise Error("the prompt is empty, and this model has no BOS token to start from: give some text")
        self._check_length(ids)
        self._checked(params.logit_bias or ())
        if isinstance(prediction, str):
            prediction = self._files.tokenizer.encode(prediction, add_special=False, parse_special=False)
        expected = () if prediction is None else self._checked(prediction)
        return Request(ids, params, self._files, self.context, expected)

    def _any_ids(self, prompt: Any) -> list[int]:
        is_conversation = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return self._chat_ids(prompt) if is_conversation else self._ids(prompt)

    def _ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._checked(self.tokenize(prompt))
        return self._checked(prompt) or self._files.tokenizer.with_bos([])

    def _chat_ids(self, messages: Messages) -> list[int]:
        if self._files.chat_template is None:
            raise Error("this model has no chat template: give it plain text (generate, or --raw)")
        return self._checked(self._files.chat_template.encode(messages, self._files.tokenizer))

    def _checked(self, ids: Iterable[int]) -> list[int]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise Error(f"expected a list of token ids, not {type(ids).__name__}")
        tokens, vocabulary = list(ids), self._model.config.vocabulary
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token < vocabulary:
                raise Error(
                    f"token id {token!r:.60} is outside the vocabulary: ids run from 0 to {vocabulary - 1}"
                )
        return [int(token) for token in tokens]

    def _check_length(self, ids: Sequence[int]) -> None:
        if len(ids) > self.context:
            raise Error(
                f"the prompt has {len(ids)} tokens, but the context holds {self.context}: "
                "shorten it, or raise the context (-c)"
            )
