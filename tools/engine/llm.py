"""The Python interface."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...backends.checkpoint import Progress, no_progress
from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from . import scoring
from .engine import Engine
from .loading import Location, load
from .params import SamplingParams, require_whole
from .prompts import Messages, Prompt
from .request import Request
from .results import Chunk, Completion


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
        self._engine = Engine(self._loaded, progress)
        self._prompts, self._scheduler = self._engine.prompts, self._engine.scheduler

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
        tokens = self._prompts.checked(ids)
        return self._files.tokenizer.decode(tokens[tokens[:1] == [self._files.tokenizer.bos] :])

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, prediction: Prompt | None = None
    ) -> Completion:
        """Continue a text or a list of ids, with no chat template."""
        return self._complete([self._engine.request(self._prompts.ids(prompt), params, prediction)])[0]

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, prediction: Prompt | None = None
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        return self._complete([self._engine.request(self._prompts.chat_ids(messages), params, prediction)])[0]

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        prediction: Prompt | None = None,
    ) -> Iterator[Chunk]:
        """Chunks, as their tokens are committed. Closing the iterator cancels the request."""
        return self._stream(
            self._engine.request(self._prompts.any_ids(prompt_or_messages), params, prediction)
        )

    def generate_many(
        self,
        prompts: Iterable[Prompt | Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Run the prompts side by side. Each gets exactly the completion that it would get alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise Error("generate_many takes a list of prompts; for one prompt, use generate")
        ids = [self._prompts.any_ids(prompt) for prompt in prompts]
        each = params if isinstance(params, Sequence) else [params] * len(ids)
        if len(each) != len(ids):
            raise Error(f"there are {len(ids)} prompts but {len(each)} SamplingParams: give one, or one each")
        return self._complete([self._engine.request(*pair) for pair in zip(ids, each, strict=True)])

    def logits(self, ids: Sequence[int]) -> Floats:
        """float32 [len(ids), vocabulary]: row i scores the token after ids[i]."""
        tokens = self._prompts.checked(ids)
        logits, done = np.empty((len(tokens), self._model.config.vocabulary), np.float32), 0
        for block in self._engine.logits(tokens, 0):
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
        return scoring.perplexity(self._engine.logits, ids, window, chunks, tokenizer.bos, self._progress)

    def _stream(self, request: Request) -> Iterator[Chunk]:
        """A generator, so that a stream which is never read is never submitted."""
        self._engine.submit([request])
        yield from self._engine.chunks(request)

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        try:
            self._engine.submit(requests)
            chunks = (chunk for request in requests for chunk in self._engine.chunks(request))
            return [chunk.completion for chunk in chunks if chunk.completion]
        finally:
            for request in requests:
                request.cancel()


def engine_of(llm: LLM) -> Engine:
    """The internal interface, for the server and batch jobs."""
    return llm._engine
