"""What one line of the input asks for. Nothing here touches a file or a model."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from ..formats.lines import Line
from ..wire import CHAT, COMPLETIONS

CustomId = str | int | None


class Entry(NamedTuple):
    row: int  # from 1; unlike the line's number, it skips blank lines
    line: Line


@dataclass(frozen=True)
class Row:
    custom_id: CustomId
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class BadRow:
    custom_id: CustomId
    code: str
    message: str
    param: str | None = None


def numbered(lines: Iterable[Line]) -> Iterator[Entry]:
    return (Entry(row, line) for row, line in enumerate(lines, 1))


def read_row(line: Line) -> Row | BadRow:
    """A row of OpenAI's batch format, or a plain one, which is a request's body by itself.

    >>> read_row(Line(1, '{"custom_id": "a", "prompt": "Once"}'))
    Row(custom_id='a', url='/v1/completions', body={'prompt': 'Once'})
    """
    fields = line.fault or _json_object(line.text)
    if isinstance(fields, str):
        return BadRow(None, "invalid_json_line", fields)
    custom_id = fields.pop("custom_id", fields.pop("id", None))
    if isinstance(custom_id, bool) or not isinstance(custom_id, CustomId):
        return BadRow(None, "invalid_request", "custom_id must be a string or a whole number", "custom_id")

    enveloped = "body" in fields
    body, url = (fields["body"], fields.get("url")) if enveloped else (fields, None)
    if not isinstance(body, dict):
        return BadRow(custom_id, "invalid_request", "body must be a JSON object", "body")
    if enveloped and fields.get("method", "POST") != "POST":
        return BadRow(custom_id, "invalid_request", "method must be POST", "method")
    if url not in (None, CHAT, COMPLETIONS):
        return BadRow(custom_id, "invalid_url", f"url must be {CHAT} or {COMPLETIONS}", "url")

    # A table that is saved as JSON lines has a null in each empty cell.
    body = {name: value for name, value in body.items() if value is not None}
    if url is None and ("messages" in body) == ("prompt" in body):
        return BadRow(custom_id, "invalid_request", "give either a prompt or messages")
    return Row(custom_id, url or (CHAT if "messages" in body else COMPLETIONS), body)


def _json_object(text: str) -> dict[str, Any] | str:
    """The object, or why there is none."""
    remedy = "write one JSON object on each line"
    try:
        value = json.loads(text, parse_constant=_refuse)
    except json.JSONDecodeError as error:
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}): {remedy}"
    except ValueError as error:
        return f"it is not valid JSON ({error!s:.60}): {remedy}"
    except RecursionError:
        return "its JSON nests too deeply: flatten it"
    return value if isinstance(value, dict) else f"it is not a JSON object: {remedy}"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")
