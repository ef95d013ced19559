"""Checks what a caller wrote (a constraint, or a tool's parameters), and turns it into a grammar.

Nothing here knows a model, so it can run in a process of its own.
"""

import json
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from ...formats.field_error import FieldError
from ...formats.replies.arguments.syntax import SYNTAXES, text_parameters
from .argument_grammar import ArgumentGrammar
from .gbnf import GbnfError, is_gbnf, to_lark
from .lark import lark_literal
from .schemas import SchemaError, enforceable

Grammar = dict[str, Any]  # an entry of llguidance's list of grammars

LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors would quote the output and the parser's state
_REWORDINGS = (
    (r"(?m)^\s*(\d*\s+\||\^|<non-verbose|while processing).*", ""),
    (r"^(?:at )?(\d+)\((\d+)\)", r"line \1, column \2"),
    (r"^NoExtension\w*", "no text that the model can write matches it"),
)


class Part(NamedTuple):
    field: str  # "tools", or the constraint's name in `SamplingParams`
    place: str  # as errors name it
    text: str  # JSON, for a schema or for choices
    strict: bool = True
    syntax: str = "json"  # in which a tool's arguments are written
    quote: str = ""  # the Lark terminal of that syntax's quote


def grammars_of(parts: Sequence[Part], seconds: float = math.inf) -> list[Grammar]:
    """Return a grammar for each part, or raise a `FieldError` that names the place of the first fault.

    After `seconds`, it raises `TimeoutError` between two calls of llguidance, which limits each one's work.
    """
    deadline = time.monotonic() + seconds

    def schema_fault(schema: dict[str, Any]) -> str:
        if time.monotonic() > deadline:
            raise TimeoutError
        return fault_of(compiled(_byte_tokenizer(), [{"json_schema": schema}]))

    grammars = []
    for part in parts:
        try:
            grammars.append(_grammar(part, schema_fault))
        except (SchemaError, GbnfError) as fault:
            raise FieldError(f"{part.place} {fault}", part.field) from None
        except RecursionError:
            raise FieldError(
                f"references nest too deeply to compile: flatten {part.place}", part.field
            ) from None
    return grammars


def compiled(tokenizer: LLTokenizer, grammars: Sequence[Grammar]) -> LLMatcher:
    """Compile a grammar and those that it names. Some faults show only in a mask, so one is made."""
    matcher = LLMatcher(tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return matcher


def fault_of(matcher: LLMatcher) -> str:
    """Return a matcher's error as one line, without the source that it quotes."""
    fault = matcher.get_error()
    for pattern, plain in _REWORDINGS:
        fault = re.sub(pattern, plain, fault)
    return " ".join(fault.split())[:300]


def _grammar(part: Part, schema_fault: Callable[[dict[str, Any]], str]) -> Grammar:
    if part.field == "json_schema":
        return {"json_schema": enforceable(json.loads(part.text), part.strict, schema_fault)}
    if part.field == "tools":
        parameters = json.loads(part.text)
        schema = enforceable(_as_object(parameters), part.strict, schema_fault)
        if part.syntax not in SYNTAXES:
            return {"json_schema": schema}
        grammar = ArgumentGrammar(schema, SYNTAXES[part.syntax], part.quote, part.strict)
        lark = grammar.lark(text_parameters(parameters, part.strict))
    elif part.field == "regex":
        pattern = regex_to_lark(part.text, use_ascii="d")  # or else \d would take every script's digits
        lark = f"start: /{pattern}/"
    elif part.field == "choices":
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(lark_literal, json.loads(part.text)))
    else:
        lark = to_lark(part.text) if is_gbnf(part.text) else part.text
    # Its errors wait for the model's tokenizer, since it may name tokens. This shows a crash or a hang.
    compiled(_byte_tokenizer(), [{"lark_grammar": lark}])
    return {"lark_grammar": lark}


def _as_object(parameters: dict[str, Any]) -> dict[str, Any]:
    """Hold a tool's arguments to an object, which has no keys if the tool lists none."""
    stated = parameters.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise SchemaError("#/type", f'the parameters must have the type "object", not {stated!r:.60}')
    other_keys = ("required", "minProperties", "$ref", "allOf", "anyOf", "oneOf")
    takes_none = parameters.get("properties") == {} and not any(map(parameters.get, other_keys))
    return ({"additionalProperties": False} if takes_none else {}) | parameters | {"type": "object"}


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
