r"""Translates llama.cpp's GBNF into llguidance's Lark.

Lark's terminals are greedy, so `[a-z]+ "s"` as two of them could never end. Here each rule that is not
recursive becomes one terminal, the root too, and within a terminal any way of matching counts. llguidance's
own converter leaves the root a rule, and spoils escapes such as \u00e9.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .lark import lark_literal

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    | (?P<head>[\w-]+)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^\]\\]|\\.)*)\]
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<sign>[|().])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class GbnfError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"at line {line}: {cause}")


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def is_gbnf(grammar: str) -> bool:
    """Tell GBNF from Lark, by its first rule."""
    code = (line for line in grammar.splitlines() if not line.lstrip().startswith("#"))
    return bool(re.match(r"\s*[\w-]+\s*::=", "\n".join(code)))


def to_lark(grammar: str) -> str:
    """Return the same grammar in Lark.

    >>> print(to_lark('root ::= word "s"\\nword ::= [a-z]+'))
    start: T0
    T0: T1 "s"
    T1: /[\\x{61}-\\x{7a}]/+
    """
    rules: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    for token in _tokens(grammar):
        if token.kind == "head":
            rules[token.text] = body = []
        else:
            body.append(token)
    if "root" not in rules:
        raise GbnfError(1, "the grammar has no rule named root")
    for token in (token for body in rules.values() for token in body):
        if token.kind == "name" and token.text not in rules:
            raise GbnfError(token.line, f"the rule {token.text:.60} is not defined")

    terminals = _without_recursion(
        {name: {t.text for t in body if t.kind == "name"} for name, body in rules.items()}
    )
    names = {name: f"{'T' if name in terminals else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(body, names)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _tokens(grammar: str) -> Iterator[_Token]:
    position = 0
    line = 1
    while position < len(grammar):
        found = _TOKEN.match(grammar, position)
        if not found or not found.lastgroup:
            raise GbnfError(line, f"cannot read {grammar[position : position + 20]!r}")
        if found.lastgroup != "space":
            yield _Token(found.lastgroup, found[found.lastgroup], line)
        position = found.end()
        line += found[0].count("\n")


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    """Find the rules that lead to no cycle."""
    found: set[str] = set()
    while more := {name for name, used in uses.items() if name not in found and used <= found}:
        found |= more
    return found


def _expression(body: list[_Token], names: dict[str, str]) -> str:
    groups: list[list[str]] = [[]]  # the items so far, for each open parenthesis
    for token in body:
        items = groups[-1]
        match token.kind, token.text:
            case "sign", "(":
                groups.append([])
            case "sign", ")":
                if len(groups) == 1:
                    raise GbnfError(token.line, "a ) closes nothing")
                groups.pop()
                groups[-1].append(f"({_joined(items)})")
            case "repeat", repeat:
                if not items or items[-1] == "|":
                    raise GbnfError(token.line, f"{repeat} follows nothing")
                is_repeated = items[-1][-1] in "*+?}"
                items[-1] = (f"({items[-1]})" if is_repeated else items[-1]) + "".join(repeat.split())
            case "name", name:
                items.append(names[name])
            case _:
                items.append(_atom(token))
    if len(groups) > 1:
        raise GbnfError(body[-1].line, "a ( is never closed")
    return _joined(groups[0])


def _joined(items: list[str]) -> str:
    """Join a sequence, with "" for each alternative that is empty."""
    alternatives: list[list[str]] = [[]]
    for item in items:
        if item == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(item)
    return " | ".join(" ".join(alternative) or '""' for alternative in alternatives)


def _atom(token: _Token) -> str:
    if token.kind == "sign":
        return "/(?s:.)/" if token.text == "." else token.text
    spellings = _CHARACTER.findall(token.text)
    if token.kind == "literal":
        return lark_literal("".join(_character(each, token.line) for each in spellings))

    negation = "^" if spellings[:1] == ["^"] else ""
    spellings = spellings[len(negation) :]
    members = ""
    while spellings:
        is_range = len(spellings) >= 3 and spellings[1] == "-"
        ends = spellings[0:3:2] if is_range else spellings[:1]
        members += "-".join(f"\\x{{{ord(_character(end, token.line)):x}}}" for end in ends)
        del spellings[: 3 if is_range else 1]
    return f"/[{negation}{members}]/"


def _character(spelling: str, line: int) -> str:
    if len(spelling) == 1:
        return spelling
    if len(spelling) == 2 and (spelling[1] in _ESCAPES or not spelling[1].isalnum()):
        return _ESCAPES.get(spelling[1], spelling[1])
    point = int(spelling[2:], 16) if len(spelling) > 2 else -1
    if not 0 <= point <= 0x10FFFF or 0xD800 <= point <= 0xDFFF:
        raise GbnfError(line, f"{spelling} stands for no character")
    return chr(point)
