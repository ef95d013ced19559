"""Describes the syntaxes, other than JSON, in which models write arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

KEY = r"""[^\s<>=:,{}()\[\]'"\\]+"""  # a name that each of them can write bare


@dataclass(frozen=True)
class Syntax:
    """Says how an object's members are written. Any value may also be written as JSON."""

    member: str  # with `$key` and `$value`
    separator: str
    quote: str = ""  # around a string
    escapes: bool = False  # whether a backslash escapes the next character of such a string
    nests: bool = False  # whether inner objects and lists are written in the same way, or as JSON
    sorts_keys: bool = False


SYNTAXES = {
    "tags": Syntax("<parameter=$key>\n$value\n</parameter>\n", ""),
    "python": Syntax("$key=$value", ", ", quote="'", escapes=True),
    "gemma": Syntax("$key:$value", ",", quote='<|"|>', nests=True, sorts_keys=True),
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Text(NamedTuple):
    """Describes a string that may be written without JSON's quotes and escapes."""

    choices: tuple[str, ...] | None
    shortest: int
    longest: int | None
    nullable: bool


def text_parameters(parameters: dict[str, Any], strict: bool) -> dict[str, Text]:
    """Find the parameters that are such strings. Between tags, nothing else tells "12" from 12."""
    properties = _resolved(parameters, parameters).get("properties")
    listed = properties.items() if isinstance(properties, dict) else ()
    found = {name: as_text(_resolved(schema, parameters), strict) for name, schema in listed}
    return {name: text for name, text in found.items() if text}


def as_text(schema: dict[str, Any], strict: bool) -> Text | None:
    """Describe a schema that is only a string, or null. Only JSON's spelling can keep to a strict pattern."""
    nullable = False
    match schema:
        case {"anyOf": [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)], **rest}:
            if rest.keys() & {"type", "enum", "const", "minLength", "maxLength", *_OTHER_RULES, *_PATTERNS}:
                return None
            schema = one
            nullable = True
        case {"type": ["string", "null"] | ["null", "string"]} if "enum" not in schema:
            schema = schema | {"type": "string"}
            nullable = True
    if schema.keys() & {"anyOf", "const", *_OTHER_RULES, *(_PATTERNS if strict else ())}:
        return None

    shortest = schema.get("minLength", 0)
    longest = schema.get("maxLength")
    if not isinstance(shortest, int) or not isinstance(longest, int | None):
        return None
    match schema:
        case {"enum": [*choices]} if schema.get("type", "string") == "string":
            is_simple = choices and all(isinstance(each, str) and "<" not in each for each in choices)
            return (
                Text(tuple(choices), 0, None, nullable)
                if is_simple and not shortest and longest is None
                else None
            )
        case {"type": "string"}:
            return Text(None, shortest, longest, nullable)
    return None


_OTHER_RULES = ("$ref", "allOf", "oneOf")
_PATTERNS = ("pattern", "format")


def _resolved(schema: object, root: dict[str, Any]) -> dict[str, Any]:
    """Follow a reference to one of the schema's definitions, as pydantic writes for an enum."""
    if not isinstance(schema, dict):
        return {}
    _, *steps = str(schema.get("$ref")).split("/")
    match steps:
        case ["$defs" | "definitions" as section, name] if schema["$ref"].startswith("#/"):
            target = root[section].get(name) if isinstance(root.get(section), dict) else None
            own = {key: value for key, value in schema.items() if key != "$ref"}
            if isinstance(target, dict) and own.keys() & target.keys() <= {
                "title",
                "description",
                "default",
                "type",
            }:
                return target | own if own.get("type") in (None, target.get("type")) else schema
    return schema
