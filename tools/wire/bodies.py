"""Declares the fields that the completion routes take.

`SamplingParams` checks the ranges of the sampling values, for Python's callers too.
"""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from .errors import ApiError
from .schema import Body, ListOf, Number, Object, Switch, Whole, expects

MAX_CHOICES = 256  # of one call: its prompts times `n`
MAX_MESSAGES = 10_000
MAX_TOP_LOGPROBS = 20
ROLES = ("system", "developer", "user", "assistant", "tool")

Samples = Annotated[int, Field(ge=1, le=MAX_CHOICES), expects(f"a whole number, from 1 to {MAX_CHOICES}")]
TopLogprobs = Annotated[
    int, Field(ge=0, le=MAX_TOP_LOGPROBS), expects(f"a whole number, from 0 to {MAX_TOP_LOGPROBS}")
]
Truncation = Annotated[int, Field(ge=-1), expects("a whole number, -1 or more")]
Stops = Annotated[str | ListOf[str | None], expects("a string or a list of strings")]
StopTokens = Annotated[ListOf[int | None], expects("a list of token ids")]
Biases = Annotated[Object | list[Any], expects("an object of token ids and numbers, or a list of pairs")]
Prompt = str | ListOf[int]
Prompts = Annotated[
    Prompt | Annotated[ListOf[Prompt], Field(max_length=MAX_CHOICES)],
    expects(f"a string, a list of token ids, or a list of either with at most {MAX_CHOICES} items"),
]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Body):
    include_usage: Switch = False


def _text_of(part: object) -> object:
    return part.get("text") if isinstance(part, dict) else None


# A model for each of half a million parts would hold the GIL for seconds.
PartText = Annotated[str, BeforeValidator(_text_of)]


class Prediction(Body):
    type: Literal["content"]
    content: str | ListOf[PartText]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(self.content)


class GenerationBody(Body):
    """Holds the fields that chat and plain completions share."""

    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    n_predict: Whole | None = None
    min_tokens: Whole | None = None
    temperature: Number | None = None
    top_k: Whole | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    seed: Whole | None = None
    stop: Stops | None = None
    stop_token_ids: StopTokens | None = None
    ignore_eos: Switch | None = None
    repeat_penalty: Number | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    logit_bias: Biases | None = None

    n: Samples | None = None
    n_cmpl: Samples | None = None  # llama.cpp's name
    stream: Switch = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Annotated[Prediction, expects('{"type": "content", "content": TEXT}')] | None = None
    truncate_prompt_tokens: Truncation | None = None
    add_special_tokens: Switch = True  # a chat has one BOS either way

    # These choose which caches the call shares. Any JSON value can name a scope.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None
    cache_prompt: Switch = True

    @property
    def samples(self) -> int:
        return self.n or self.n_cmpl or 1


class CompletionBody(GenerationBody):
    prompt: Prompts
    echo: Switch = False
    # Clients that build one body for both routes send false.
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda top: None if top is False else top)] = None


class ChatBody(GenerationBody):
    # The template sees each message as it was sent, down to the order of its members.
    messages: Annotated[list[Any], expects("a list")]
    continue_final_message: Switch | None = None
    add_generation_prompt: Switch | None = None
    chat_template_kwargs: Object = Field(default_factory=dict)
    reasoning_effort: Annotated[Effort, expects(f"one of {', '.join(get_args(Effort))}")] | None = None
    think: Switch | None = None
    enable_thinking: Switch | None = None
    # Clients that build one body for both routes send 0.
    logprobs: Annotated[Switch, BeforeValidator(lambda wanted: wanted or False)] = False
    top_logprobs: TopLogprobs = 0
    return_sources: Switch = False

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, messages: list[Any]) -> list[Any]:
        if len(messages) > MAX_MESSAGES:
            cause = f"there are {len(messages):,} messages, and the most is {MAX_MESSAGES:,}"
            raise ApiError(f"{cause}, so the prompt is too long: leave out the oldest", param="messages")
        for index, message in enumerate(messages):
            if not isinstance(message, dict) or message.get("role") not in ROLES:
                raise ApiError(f"messages[{index}] needs a role: one of {', '.join(ROLES)}", param="messages")
        return messages
