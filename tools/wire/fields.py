"""Read a JSON object field by field, so that none is silently ignored."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from ..engine.params import require_whole
from .errors import ApiError, blaming

Json = dict[str, Any]
Kind = TypeVar("Kind")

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
        body = json.loads(data)
    except RecursionError:
        raise ApiError("the body nests too deeply: flatten it") from None
    except ValueError as reason:
        raise ApiError(f"the body is not JSON ({reason})") from None
    return _object(body)


def _object(body: object) -> Json:
    if not isinstance(body, dict):
        raise ApiError(f"the body must be a JSON object, not {body!r:.60}")
    return body


class Fields:
    """Each field can be taken once. One that is null counts as absent."""

    def __init__(self, body: object) -> None:
        self._left = {name: value for name, value in _object(body).items() if value is not None}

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
