"""Declares the fields that only chat and plain completions take."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from ..bodies import MAX_CHOICES, Effort, Messages, Objects, SampledBody, ToolChoice
from ..errors import ApiError
from ..schema import Body, ListOf, Object, Switch, Text, expects

MAX_TOP_LOGPROBS = 20
ROLES = ("system", "developer", "user", "assistant", "tool")

TopLogprobs = Annotated[
    int, Field(ge=0, le=MAX_TOP_LOGPROBS), expects(f"a whole number, from 0 to {MAX_TOP_LOGPROBS}")
]
Prompt = str | ListOf[int]
Prompts = Annotated[
    Prompt | Annotated[ListOf[Prompt], Field(max_length=MAX_CHOICES)],
    expects(f"a string, a list of token ids, or a list of either with at most {MAX_CHOICES} items"),
]


class StreamOptions(Body):
    include_usage: Switch = False


class ChoicesBody(SampledBody):
    stream_options: StreamOptions = StreamOptions()
    add_special_tokens: Switch = True  # a chat has one BOS either way


class CompletionBody(ChoicesBody):
    prompt: Prompts
    suffix: Text = ""
    echo: Switch = False
    # Clients that build one body for both routes send false.
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda top: None if top is False else top)] = None

    @property
    def likeliest(self) -> int | None:
        return self.logprobs


class ChatBody(ChoicesBody):
    VERBATIM = ChoicesBody.VERBATIM | {"parameters", "arguments"}

    # The template sees each message as it was sent, down to the order of its members.
    messages: Messages
    tools: Objects | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Switch = True
    continue_final_message: Switch | None = None
    add_generation_prompt: Switch | None = None
    chat_template_kwargs: Object = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    think: Switch | None = None
    enable_thinking: Switch | None = None
    # Clients that build one body for both routes send 0.
    logprobs: Annotated[Switch, BeforeValidator(lambda wanted: wanted or False)] = False
    top_logprobs: TopLogprobs = 0
    return_sources: Switch = False

    @property
    def likeliest(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @field_validator("messages")
    @classmethod
    def _check_roles(cls, messages: list[Any]) -> list[Any]:
        for index, message in enumerate(messages):
            if not isinstance(message, dict) or message.get("role") not in ROLES:
                raise ApiError(f"messages[{index}] needs a role: one of {', '.join(ROLES)}", param="messages")
        return messages
