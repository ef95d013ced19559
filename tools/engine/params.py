"""How to choose tokens, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from ...refimpl.errors import Error


@dataclass(frozen=True)
class SamplingParams:
    """The defaults are greedy. The filters run in llama.cpp's order, with the temperature last."""

    max_tokens: int | None = 256  # None: until an end token, or until the context is full
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None: a new one for each request
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None  # -inf bans a token
    logprobs: int | None = None  # report each token's log probability, and this many of the likeliest

    def __post_init__(self) -> None:
        for name in "max_tokens", "logprobs":
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), 0)
        if self.seed is not None:
            require_whole("seed", self.seed, -(2**63), 2**64 - 1)
        require_whole("top_k", self.top_k, 0)
        _require_number("temperature", self.temperature, 0, 1e6)
        _require_number("top_p", self.top_p, 0, 1)
        _require_number("min_p", self.min_p, 0, 1)
        _require_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        _require_number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        _require_number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)

        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise Error(
                f"stop must be a string or a list of strings, none of them empty, not {self.stop!r:.80}"
            )
        object.__setattr__(self, "stop", tuple(stop))

        if not isinstance(self.logit_bias, Mapping | None):
            raise Error(f"logit_bias must map token ids to numbers, not be {self.logit_bias!r:.80}")
        for token, bias in (self.logit_bias or {}).items():
            require_whole("a token id in logit_bias", token, 0)
            _require_number(f"the logit_bias of token {token}", bias, -math.inf, 1e30)

    @property
    def changes_logits(self) -> bool:
        penalties = self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty
        return bool(self.logit_bias) or any(penalties)


def require_whole(name: str, value: object, low: int, high: int | None = None) -> None:
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is None or number < low or (high is not None and number > high):
        bounds = f"{low} or more" if high is None else f"from {low} to {high}"
        raise Error(f"{name} must be a whole number, {bounds}, not {value!r:.80}")


def _require_number(name: str, value: object, low: float, high: float) -> None:
    try:
        fits = isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high
    except OverflowError:  # an integer that no float holds
        fits = False
    if not fits:
        raise Error(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.80}")
