"""Read the prompts of plain completions and the prediction, and refuse those that outgrow the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..engine.engine import Engine
from ..engine.prompts import PromptTooLong
from .errors import ApiError, blaming
from .fields import Fields

MAX_CHOICES = 256  # of one call: its prompts times `n`


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    echo: str | None = None  # its text, if that goes before the output
    opens_reply: bool = False  # whether the output starts a new message of a chat


def plain_prompts(engine: Engine, fields: Fields, samples: int) -> list[EncodedPrompt]:
    """Read `prompt`, which is one prompt or a list of them."""
    given = fields.required("prompt")
    echo = fields.typed("echo", bool, False)
    with_bos = fields.typed("add_special_tokens", bool, True)
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) * samples > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n = {samples} make more than {MAX_CHOICES} choices"
        raise ApiError(f"{message}: send fewer", param="prompt")
    return [_plain_prompt(engine, prompt, echo, with_bos) for prompt in prompts]


def _plain_prompt(engine: Engine, prompt: object, echo: bool, with_bos: bool) -> EncodedPrompt:
    tokenizer = engine.files.tokenizer
    if isinstance(prompt, str):
        with fitting(engine, "prompt"):
            ids = engine.prompts.ids(prompt)
        if not with_bos:
            ids = tokenizer.encode(prompt, add_special=False)
        return EncodedPrompt(ids, prompt if echo else None)
    if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        with fitting(engine, "prompt"):
            return EncodedPrompt(engine.prompts.ids(prompt), tokenizer.decode(prompt) if echo else None)
    raise ApiError("prompt must be a string, a list of token ids, or a list of either", param="prompt")


def prediction_ids(engine: Engine, prediction: object) -> list[int] | None:
    match prediction:
        case None:
            return None
        case {"type": "content", "content": content} if (text := _text_of(content)) is not None:
            with fitting(engine, "prediction"):
                return engine.prompts.prediction_ids(text)
    raise ApiError('prediction must be {"type": "content", "content": TEXT}', param="prediction")


def _text_of(content: object) -> str | None:
    """A string, or OpenAI's list of text parts, joined."""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        return "".join(texts) if len(texts) == len(parts) else None
    return content if isinstance(content, str) else None


@contextmanager
def fitting(engine: Engine, param: str) -> Iterator[None]:
    """Like `blaming`, and give a text that is too long the error that clients know."""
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
