"""Encodes JSON in which an iterator stands for a long list, so that a reply never exists all at once."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# In ASCII, so that no client can take a U+2028 for the end of a line.
encode = json.JSONEncoder(separators=(",", ":"), default=list).encode


@dataclass(frozen=True)
class Encoded:
    """Holds JSON that goes into a whole response as it is, so that no number in it is rounded."""

    text: str


def materialized(value: Any) -> Any:
    """Copy the value with a list for each iterator."""
    if isinstance(value, dict):
        return {name: materialized(item) for name, item in value.items()}
    if _is_list_of_objects(value):
        return [materialized(item) for item in value]
    if isinstance(value, Encoded):
        return json.loads(value.text)
    return list(value) if isinstance(value, Iterator) else value


def encode_in_pieces(value: Any) -> Iterator[str]:
    """Yield the value's JSON, with a piece for each item of an iterator. Those items are encoded whole.

    >>> list(encode_in_pieces({"a": [1, 2], "b": iter([3, {"c": 4}])}))
    ['{', '"a":', '[1,2]', ',"b":', '[', '3', ',{"c":4}', ']', '}']
    """
    if isinstance(value, dict):
        yield "{"
        for index, (name, item) in enumerate(value.items()):
            yield f"{_comma(index)}{encode(name)}:"
            yield from encode_in_pieces(item)
        yield "}"
    elif _is_list_of_objects(value):
        yield "["
        for index, item in enumerate(value):
            yield _comma(index)
            yield from encode_in_pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield _comma(index) + encode(item)
        yield "]"
    else:
        yield value.text if isinstance(value, Encoded) else encode(value)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _comma(index: int) -> str:
    return "," if index else ""
