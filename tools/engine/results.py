"""Defines what a request gives back."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    """Scores a token by the model's own distribution, before any penalty, filter or temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, which is unfinished only if the output was cut short


@dataclass(frozen=True)
class ToolCallDelta:
    """Holds a piece of a streamed call. Only a call's first piece has its id and name."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, whose keys and values an earlier request left
    generated_tokens: int = 0
    queue_seconds: float = 0.0  # until it had a sequence
    prefill_seconds: float = 0.0  # from then until the first token
    decode_seconds: float = 0.0  # after it
    decode_steps: int = 0
    drafted: int = 0
    accepted: int = 0
    draft_seconds: float = 0.0  # the part of decode_seconds that went into guessing and planning
    accepted_prediction_tokens: int = 0  # that the output holds, in their order
    rejected_prediction_tokens: int = 0  # the rest of the prediction
    reasoning_tokens: int = 0  # of the generated ones, with the markers around them

    @property
    def prefill_rate(self) -> float:
        """Return the prompt's uncached tokens a second."""
        return (
            (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0
        )

    @property
    def decode_rate(self) -> float:
        """Return the tokens a second. The first token comes from the prefill, so it does not count."""
        return max(0, self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class Completion:
    text: str  # the answer, without reasoning or tool calls
    tokens: list[int]  # of all three, without the end token
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob] | None = None
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the answer


@dataclass(frozen=True)
class Chunk:
    """Holds a piece of a stream. Text that may yet become a marker or a stop string lags behind."""

    text: str
    tokens: list[int]
    source: str | None = None  # the drafter that guessed the token, if one did
    completion: Completion | None = None  # on the last chunk, which has no tokens
    logprobs: list[Logprob] | None = None  # of its tokens, if they were asked for
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
