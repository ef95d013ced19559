"""Defines the Python interface."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from ...backends.checkpoint import Progress, no_progress
from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from . import scoring
from .engine import Engine
from .loading import LoadOptions, Location
from .params import SamplingParams, require_whole
from .prompts import ChatOptions, Messages, Prompt
from .request import Request
from .results import Chunk, Completion

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any]


class LLM:
    """Holds a loaded model. Threads may share one, and their requests then share its steps.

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
        revision: str | None = None,
        pre_tokenizer: str | None = None,
        chat_template: str | None = None,
        kv: str = "f16",
        progress: Progress = no_progress,
    ) -> None:
        options = LoadOptions(
            model,
            quant=quant,
            inputs=inputs,
            backend=backend,
            threads=threads,
            context=context,
            draft=draft,
            draft_model=draft_model,
            ngram_static=ngram_static,
            ngram_dynamic=ngram_dynamic,
            memory_budget=memory_budget,
            revision=revision,
            pre_tokenizer=pre_tokenizer,
            chat_template=chat_template,
            kv=kv,
        )
        self._open_engine: Engine | None = Engine(options, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the open requests, save the dynamic n-gram cache, and free the model."""
        if self._open_engine:
            self._open_engine.close()
            self._open_engine = None

    @property
    def _engine(self) -> Engine:
        if not (engine := self._open_engine):
            raise Error("the model has been closed: load it again")
        return engine

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._engine.context

    @property
    def has_chat_template(self) -> bool:
        return self._engine.files.chat_template is not None

    def tokenize(self, text: str) -> list[int]:
        """Return the ids that `generate` would use: after BOS if the model has one, with control tokens."""
        _require_text(text)
        return self._engine.files.tokenizer.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        tokens = self._engine.prompts.checked(ids)
        tokenizer = self._engine.files.tokenizer
        starts_with_bos = tokens[:1] == [tokenizer.bos]
        return tokenizer.decode(tokens[1:] if starts_with_bos else tokens)

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, prediction: Prompt | None = None
    ) -> Completion:
        """Continue a text or a list of ids, with no chat template."""
        return self._complete(self._engine.request(self._engine.prompts.ids(prompt), params, prediction))

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        prediction: Prompt | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Answer a conversation, through the model's chat template."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, thinking, template_options)
        ids, reply = self._engine.prompts.chat(messages, options)
        return self._complete(self._engine.request(ids, params, prediction, reply=reply))

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        prediction: Prompt | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Iterator[Chunk]:
        """Yield chunks as their tokens are committed. Closing the iterator cancels the request."""
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, thinking, template_options)
        return self._engine.chunks(self._request(prompt_or_messages, options, params, prediction))

    def generate_many(
        self,
        prompts: Iterable[Prompt | Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Run the prompts side by side. Each gets exactly the completion that it would get alone."""
        rows = _rows("prompts", prompts)
        one_for_all = params is None or isinstance(params, SamplingParams)
        each: list[Any] = [params] * len(rows) if one_for_all else _rows("params", params)
        if len(each) != len(rows):
            raise Error(
                f"there are {len(rows)} prompts but {len(each)} SamplingParams: give one, or one each"
            )
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, thinking, template_options)
        requests = []
        for index, (prompt, its_params) in enumerate(zip(rows, each, strict=True)):
            with _naming_row(index):
                requests.append(self._request(prompt, options, its_params))
        self._engine.complete(requests)
        completions = []
        for index, request in enumerate(requests):
            with _naming_row(index):
                completions.append(_completion_of(request))
        return completions

    def logits(self, ids: Sequence[int]) -> Floats:
        """Return float32 [len(ids), vocabulary], in which row i scores the token after ids[i]."""
        tokens = self._engine.prompts.checked(ids)
        self._engine.prompts.check_length(tokens)
        logits = np.empty((len(tokens), self._engine.files.checkpoint.config.vocabulary), np.float32)

        def fill(score: scoring.Scorer, _: Progress) -> None:
            done = 0
            for block in score(tokens, 0):
                logits[done : done + len(block)] = block
                done += len(block)

        self._engine.scored(fill)
        return logits

    def perplexity(self, text: str, window: int = 512, chunks: int | None = None) -> scoring.Perplexity:
        """Measure whole windows of the text, or the first `chunks` of them, as llama.cpp does."""
        _require_text(text)
        require_whole("the window", window, 4, self.context)
        if chunks is not None:
            require_whole("chunks", chunks, 1)
        tokenizer = self._engine.files.tokenizer
        ids = tokenizer.encode_corpus(text)
        return self._engine.scored(
            lambda score, progress: scoring.perplexity(score, ids, window, chunks, tokenizer.bos, progress)
        )

    def _request(
        self,
        given: Any,
        options: ChatOptions,
        params: SamplingParams | None,
        prediction: Prompt | None = None,
    ) -> Request:
        ids, reply = self._engine.prompts.encode(given, options)
        return self._engine.request(ids, params, prediction, reply=reply)

    def _complete(self, request: Request) -> Completion:
        self._engine.complete([request])
        return _completion_of(request)


def engine_of(llm: LLM) -> Engine:
    """Return the internal interface, for `chat`, the server and batch jobs."""
    return llm._engine


def _completion_of(request: Request) -> Completion:
    if request.error:
        raise request.error
    assert request.completion
    return request.completion


def _require_text(text: object) -> None:
    if not isinstance(text, str):
        raise Error(f"text must be a string, not {type(text).__name__}")


def _rows(name: str, given: object) -> list[Any]:
    """List one of `generate_many`'s arguments. A table or a dict would iterate over its column names."""
    kind = type(given).__name__
    if isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names"):
        raise Error(f"generate_many takes a list of {name}, not a {kind}: give one column, or its values")
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise Error(f"generate_many takes a list of {name}, not a {kind}; for one prompt, use generate")
    return list(given)


@contextmanager
def _naming_row(index: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"prompts[{index}]: {error}",)
        raise
