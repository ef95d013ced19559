"""Says how to choose tokens, and when to stop."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...refimpl.arithmetic import Floats, Integers
from ...refimpl.errors import Error
from ..formats.field_error import FieldError

MAX_TOKEN_ID = 2**31 - 1
MAX_BIAS = 1e30
CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class SamplingParams:
    """Says how to choose a request's tokens, and when to stop.

    The defaults are greedy. The filters run in llama.cpp's order, with the temperature last.
    """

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
    _: KW_ONLY
    min_tokens: int = 0  # before which only the limit on length ends the output
    stop_token_ids: Sequence[int] = ()  # further end tokens, which `ignore_eos` does not ignore
    # At most one of these constrains the answer.
    json_schema: Any = None  # a schema, its JSON text, or a pydantic model
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in "max_tokens", "logprobs":
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), 0)
        if self.seed is not None:
            require_whole("seed", self.seed, -(2**63), 2**64 - 1)
        require_whole("top_k", self.top_k, 0)
        require_whole("min_tokens", self.min_tokens, 0)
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

        ends = () if self.stop_token_ids is None else self.stop_token_ids
        if isinstance(ends, str | bytes | Mapping) or not isinstance(ends, Iterable):
            raise Error(f"stop_token_ids must be a list of token ids, not {ends!r:.80}")
        object.__setattr__(self, "stop_token_ids", tuple(ends))
        _require_ids("stop_token_ids", self.stop_token_ids)

        if self.logit_bias is not None:
            _require_biases(self.logit_bias)
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))  # the caller may change theirs

        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise FieldError(f"an answer can have one constraint: give {given[0]} or {given[1]}", given[1])
        for name in given:
            object.__setattr__(self, name, _constraint(name, getattr(self, name)))

    @property
    def constraint(self) -> str | None:
        """Name the field that constrains the answer, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def penalizes(self) -> bool:
        return any((self.repetition_penalty != 1, self.presence_penalty, self.frequency_penalty))

    @cached_property
    def bias_arrays(self) -> tuple[Integers, Floats]:
        """Return the ids and the amounts of `logit_bias`, as arrays that every sample shares."""
        biases = self.logit_bias or {}
        return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)


def _constraint(name: str, given: Any) -> Any:
    """Check a constraint's type, and return a copy that the caller cannot change."""
    if name == "json_schema":
        return _schema(given)
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    texts = tuple(given) if name == "choices" and is_list else (given,)
    if not texts or is_list != (name == "choices") or not all(isinstance(text, str) for text in texts):
        expected = "a list of one or more strings" if name == "choices" else "a string"
        raise FieldError(f"{name} must be {expected}, not {given!r:.80}", name)
    if any(map(_SURROGATE.search, texts)):
        raise FieldError(f"{name} has a lone surrogate, which is no character: give it as UTF-8", name)
    return texts if name == "choices" else given


def _schema(given: Any) -> dict[str, Any] | bool:
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        copied = json.loads(json.dumps(schema, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as reason:
        raise FieldError(f"json_schema is not valid JSON ({reason!s:.120})", "json_schema") from None
    if not isinstance(copied, dict | bool):
        raise FieldError(f"json_schema must be an object, not {given!r:.80}", "json_schema")
    return copied


def _require_ids(name: str, tokens: Sequence[int]) -> None:
    """Check plain integers by their extremes, since a list may name the whole vocabulary."""
    plain = set(map(type, tokens)) == {int}
    for token in (min(tokens), max(tokens)) if plain else tokens:
        require_whole(f"a token id in {name}", token, 0, MAX_TOKEN_ID)


def _require_biases(biases: Mapping[int, float]) -> None:
    if not isinstance(biases, Mapping):
        raise Error(f"logit_bias must map token ids to numbers, not be {biases!r:.80}")
    _require_ids("logit_bias", list(biases))
    for token, bias in biases.items():
        if type(bias) not in (int, float) or not -MAX_BIAS <= bias <= MAX_BIAS:  # the usual case is quick
            _require_number(f"the logit_bias of token {token}", bias, -math.inf, MAX_BIAS)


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
