"""Read the prompts of plain completions and the prediction, and refuse those that outgrow the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..engine.engine import Engine
from ..engine.prompts import PromptTooLong
from ..formats.replies.reply import RAW, Reply
from .bodies import MAX_CHOICES, CompletionBody, Prediction, Prompt
from .errors import ApiError, blaming


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    echo: str | None = None  # its text, if that goes before the output
    reply: Reply = RAW


def plain_prompts(engine: Engine, body: CompletionBody) -> list[EncodedPrompt]:
    """Read `prompt`, which is one prompt or a list of them."""
    given: Any = body.prompt
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = given if several else [given]
    if len(prompts) * body.samples > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n = {body.samples} make more than {MAX_CHOICES} choices"
        raise ApiError(f"{message}: send fewer", param="prompt")
    return [_plain_prompt(engine, prompt, body.echo, body.add_special_tokens) for prompt in prompts]


def _plain_prompt(engine: Engine, prompt: Prompt, echo: bool, with_bos: bool) -> EncodedPrompt:
    tokenizer = engine.files.tokenizer
    with fitting(engine, "prompt"):
        ids = engine.prompts.ids(prompt)
    if not isinstance(prompt, str):
        return EncodedPrompt(ids, tokenizer.decode(prompt) if echo else None)
    if not with_bos:
        ids = tokenizer.encode(prompt, add_special=False)
    return EncodedPrompt(ids, prompt if echo else None)


def prediction_ids(engine: Engine, prediction: Prediction | None) -> list[int] | None:
    if prediction is None:
        return None
    with fitting(engine, "prediction"):
        return engine.prompts.prediction_ids(prediction.text)


@contextmanager
def fitting(engine: Engine, param: str) -> Iterator[None]:
    """Act as `blaming` does, but give a text that is too long the error that clients know."""
    with blaming(param):
        try:
            yield
        except PromptTooLong as refusal:
            raise _too_long(engine, param, refusal.size) from None


def check_room(engine: Engine, tokens: int, param: str, needs_room: bool = False) -> None:
    if tokens > engine.context:
        raise _too_long(engine, param, f"{tokens} tokens")
    if tokens == engine.context and needs_room:
        raise _too_long(engine, param, "all of them")


def _too_long(engine: Engine, param: str, taken: str) -> ApiError:
    """LiteLLM knows this error by the first words of its message, and LangChain by the last."""
    code = "context_length_exceeded"
    message = f"This model's maximum context length is {engine.context} tokens, and {param!r} takes {taken}"
    return ApiError(f"{message}: shorten it ({code})", param=param, code=code)
