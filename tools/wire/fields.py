"""Read a JSON object field by field, so that none is silently ignored."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

from ..engine.params import require_whole
from .errors import ApiError, blaming

Json = dict[str, Any]
Kind = TypeVar("Kind")

MAX_DEPTH = 64
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}

# Fields that cannot change an answer.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("cache_prompt", "timings_per_token"),  # llama.cpp's
)
# Features that tritspec lacks, with the values that ask for nothing.
_LACKING: Mapping[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
}


def parse_json(data: bytes | str) -> Json:
    try:
        return _object(json.loads(data))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as reason:
        raise ApiError(f"the body is not JSON ({reason})") from None


def _object(body: object) -> Json:
    if not isinstance(body, dict):
        raise ApiError(f"the body must be a JSON object, not {type(body).__name__}")
    return body


def _check_depth(body: Json) -> None:
    """So that nothing which prints or walks a field can overflow the stack."""
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        values = list(
            chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        )
        flat = {dict, list}.isdisjoint(map(type, values))  # quick, for long lists of ids
        level = [] if flat else [value for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(f"the body nests more than {MAX_DEPTH} deep: flatten it")


def _as_whole(value: Any) -> Any:
    """JSON has one kind of number, and pandas writes 3 as 3.0 in a column that has gaps."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


class Fields:
    """Each field can be taken once. One that is null counts as absent."""

    def __init__(self, body: object) -> None:
        self._left = {name: _as_whole(value) for name, value in _object(body).items() if value is not None}
        _check_depth(self._left)

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def required(self, name: str) -> Any:
        if name not in self._left:
            raise ApiError(f"{name} is missing", param=name, code="missing_required_parameter")
        return self.take(name)

    def typed(self, name: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        """With no default, the field is required."""
        value = self.required(name) if default is None else self.take(name, default)
        if not isinstance(value, kind):
            raise ApiError(f"{name} must be {_KINDS[kind]}, not {value!r:.60}", param=name)
        return value

    def whole(self, name: str, low: int, high: int | None = None) -> int | None:
        value: int | None = self.take(name)
        if value is not None:
            with blaming(name):
                require_whole(name, value, low, high)
        return value

    def refuse_the_rest(self) -> None:
        """Nobody can tell that an unknown field would not have changed the answer."""
        for name, value in self._left.items():
            if name not in _IGNORED and value not in _LACKING.get(name, ()):
                raise ApiError(
                    f"the field {name!r:.60} is not supported here: leave it out",
                    param=name[:60],
                    code="unsupported_parameter",
                )
