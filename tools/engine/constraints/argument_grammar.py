"""Writes the Lark grammar of a tool's arguments, for a model that does not write them as JSON.

It follows a schema from `schemas.py` for as long as that is plain objects, lists and strings. Any other part
is left to llguidance as JSON, which the readers take too, so the schema is still enforced whole.
"""

import json
import re
from typing import Any

from ...formats.replies.arguments.syntax import KEY, Syntax, Text, as_text
from .lark import lark_literal
from .schemas import Schema, SchemaError

_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_LIST_RULES = {"type", "items", "minItems", "maxItems"}
_PYTHON_STRING = r"""/'([^'\\]|\\['"\\nrt])*'/"""


class ArgumentGrammar:
    """Collects the rules. `quote` is the Lark terminal of the syntax's quote, which may be a token."""

    def __init__(self, schema: dict[str, Any], syntax: Syntax, quote: str, strict: bool) -> None:
        self._whole = schema
        self._syntax = syntax
        self._quote = quote
        self._strict = strict
        self._rules: list[str] = []
        self._references: dict[str, str] = {}

    def lark(self, texts: dict[str, Text]) -> str:
        """Return the grammar of the members. `texts` are the parameters that stand bare between tags."""
        root = self._whole["$defs"]["0"]
        if root.keys() == {"$ref", "type"} and isinstance(target := self._target(root), dict):
            root = target
        if not _is_plain_object(root | {"type": "object"}):
            if self._strict:
                raise SchemaError("#", "this model's calls can only list plain parameters: use `properties`")
            listed = {key: each for key, each in root.get("properties", {}).items() if re.fullmatch(KEY, key)}
            root = {
                "properties": listed,
                "required": [key for key in root.get("required", []) if key in listed],
            }
        start = self._members(root, {} if self._syntax.quote else texts)
        return "\n".join([f"start: {start}", "ANY: /(?s:.*)/", *self._rules])

    def _members(self, node: dict[str, Any], texts: dict[str, Text]) -> str:
        separator = lark_literal(self._syntax.separator) if self._syntax.separator else ""
        properties = node.get("properties", {})
        others = node.get("additionalProperties", True)
        if not properties and others is not False:
            member = self._rule(self._member(f"/{KEY}/", others, None))
            return f"({member} ({separator} {member})*)?"

        # From the last key back: what may follow a member, and what may come first.
        rest = first = '""'
        for key in reversed(sorted(properties, key=str.lower) if self._syntax.sorts_keys else properties):
            is_required = key in node.get("required", [])
            if properties[key] is not False:
                member = self._rule(self._member(lark_literal(key), properties[key], texts.get(key)))
                first = self._rule(f"{member} {rest}" + ("" if is_required else f" | {first}"))
                rest = self._rule(f"({separator} {member}){'' if is_required else '?'} {rest}")
        return first

    def _member(self, key: str, schema: Schema, text: Text | None) -> str:
        before, between, end = re.split(r"\$key|\$value", self._syntax.member)
        head = self._terminal(f"{lark_literal(before)} {key} {lark_literal(between)}")
        if not text:
            return f"{head} ({self._value(schema)}) {lark_literal(end) if end else ''}"
        null = f' | ("null" | "None") {lark_literal(end)}' if text.nullable else ""
        return f"{head} {self._terminal(f'({_until(text, lark_literal(end))}){null}')}"

    def _value(self, schema: Schema) -> str:
        node = schema if isinstance(schema, dict) else {}
        if self._syntax.nests and schema is not False and (nested := self._nested_value(node)):
            return nested
        if node == {"type": "null"}:
            return '"null" | "None"'
        spellings = [self._json(schema)]
        if node == {"type": "boolean"}:
            spellings += ['"True"', '"False"']
        if _is_optional(node):
            spellings.append('"None"')
        if self._syntax.escapes:
            spellings += self._python_strings(self._target(node) if node.keys() == {"$ref"} else node)
        return " | ".join(spellings)

    def _nested_value(self, node: dict[str, Any]) -> str | None:
        """Match a value in the syntax's own spelling, if that can keep to the schema."""
        if not node:
            return self._any_value()
        if node.keys() == {"$ref"}:
            return self._reference(node)
        if _is_optional(node):
            return " | ".join(f"({self._value(option)})" for option in node["anyOf"])
        if text := as_text(node, self._strict):
            return self._quoted(text) + (' | "null"' if text.nullable else "")
        if _is_plain_object(node):
            return f'"{{" {self._members(node, {})} "}}"'
        if _is_plain_list(node):
            return f'"[" {self._items(node)} "]"'
        return None

    def _python_strings(self, schema: Schema) -> list[str]:
        """Match a string in single quotes, unless its escapes would have to be counted."""
        match as_text(schema, self._strict) if isinstance(schema, dict) else None:
            case Text(choices=None, shortest=0, longest=None):
                return [_PYTHON_STRING]
            case Text(choices=tuple(choices)):
                return [lark_literal(f"'{each}'") for each in choices if not re.search(r"['\\]", each)]
        return []

    def _quoted(self, text: Text) -> str:
        if self._quote.startswith("<["):  # a token, which no text can match
            return f"{self._quote} {self._terminal(_characters(text))} {self._quote}"
        return self._terminal(f"{self._quote} ({_until(text, self._quote)})")

    def _items(self, node: dict[str, Any]) -> str:
        fewest = node.get("minItems", 0)
        most = node.get("maxItems")
        if most == 0:
            return ""
        item = self._rule(self._value(node.get("items", True)))
        repeats = f"{{{max(0, int(fewest) - 1)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({lark_literal(self._syntax.separator)} {item}){repeats}"
        return f"({item} {more}){'' if fewest else '?'}"

    def _any_value(self) -> str:
        if "any" not in self._references:
            self._references["any"] = "any"
            kinds = ("string", "number", "boolean", "null", "array", "object")
            self._rules.append("any: " + " | ".join(f"({self._value({'type': kind})})" for kind in kinds))
        return "any"

    def _reference(self, node: dict[str, Any]) -> str:
        if node["$ref"] not in self._references:
            name = self._references[node["$ref"]] = f"reference{len(self._references)}"
            self._rules.append(f"{name}: {self._value(self._target(node))}")
        return self._references[node["$ref"]]

    def _target(self, node: dict[str, Any]) -> Schema:
        target: Schema = self._whole["$defs"][node["$ref"].rpartition("/")[2]]
        return target

    def _json(self, schema: Schema) -> str:
        text = json.dumps(schema)
        shared = {key: self._whole[key] for key in ["x-guidance", *(["$defs"] if '"$ref"' in text else [])]}
        return self._rule("%json " + json.dumps({"allOf": [schema]} | shared))

    def _rule(self, body: str) -> str:
        self._rules.append(f"r{len(self._rules)}: {body}")
        return f"r{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        self._rules.append(f"T{len(self._rules)}: {body}")
        return f"T{len(self._rules) - 1}"


def _is_plain_object(node: dict[str, Any]) -> bool:
    listed = node.get("properties", {})
    has_plain_keys = all(re.fullmatch(KEY, key) for key in listed) and set(node.get("required", [])) <= set(
        listed
    )
    return node.get("type") == "object" and node.keys() <= _OBJECT_RULES and has_plain_keys


def _is_plain_list(node: dict[str, Any]) -> bool:
    items = node.get("items", True)
    return (
        node.get("type") == "array"
        and node.keys() <= _LIST_RULES
        and (items is True or isinstance(items, dict))
    )


def _is_optional(node: dict[str, Any]) -> bool:
    return node.keys() == {"anyOf"} and len(node["anyOf"]) == 2 and {"type": "null"} in node["anyOf"]


def _characters(text: Text) -> str:
    if text.choices:
        return " | ".join(map(lark_literal, text.choices))
    return f"/(?s:.{{{text.shortest},{'' if text.longest is None else text.longest}}})/"


def _until(text: Text, end: str) -> str:
    """Match a string and its end, which is the first of its kind, since the reader stops there."""
    return f"(({_characters(text)}) {end}) & ~(ANY {end} /(?s:.+)/)"
