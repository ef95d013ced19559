"""Reads the fields that constrain an answer, in the spellings of OpenAI, llama.cpp and vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .bodies import GenerationBody
from .errors import ApiError
from .parsing import Json

_ANY_OBJECT = {"type": "object"}

_PLAIN_FIELDS = {
    "json_schema": "json_schema",
    "grammar": "grammar",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "guided_choice": "choices",
}
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choices"}


@dataclass(frozen=True)
class Constraint:
    param: str  # where the body has it
    kind: str | None = None  # a field of `SamplingParams`, or None for free text
    value: Any = None


def asked_constraint(fields: GenerationBody) -> Constraint | None:
    """Return the body's one constraint, or None if the body leaves that to the defaults."""
    given = [*_plain_fields(fields), *_structured_outputs(fields.structured_outputs)]
    given += [_from_format(param, stated) for param, stated in fields.formats.items() if stated]
    binding = [constraint for constraint in given if constraint.kind]
    if len(binding) > 1:
        first, second, *_ = binding
        message = f"{first.param} and {second.param} both constrain the answer: leave one out"
        raise ApiError(message, param=second.param)
    return next(iter(binding or given), None)


def _plain_fields(fields: GenerationBody) -> Iterator[Constraint]:
    for param, kind in _PLAIN_FIELDS.items():
        if _is_set(value := getattr(fields, param)):
            yield Constraint(param, kind, value)


def _structured_outputs(stated: Json) -> Iterator[Constraint]:
    for name, value in stated.items():
        param = f"structured_outputs.{name:.60}"
        if name in _STRUCTURED_OUTPUTS:
            if _is_set(value):
                yield Constraint(param, _STRUCTURED_OUTPUTS[name], value)
        elif name == "json_object" and value is True:
            yield Constraint(param, "json_schema", _ANY_OBJECT)
        elif value and name != "disable_fallback":  # there is nothing to fall back to
            message = f"{param} is not supported here with that value: leave it out"
            raise ApiError(message, param=param, code="unsupported_parameter")


def _is_set(value: object) -> bool:
    """Clients send an empty text or list for none. An empty schema, though, asks for any JSON."""
    return value not in (None, "", [])


def _from_format(param: str, stated: Json) -> Constraint:
    """Read a format. Chat completions wrap its schema in `json_schema`, and the other APIs do not."""
    match stated:
        case {"type": "text"}:
            return Constraint(param)
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return Constraint(param, "json_schema", schema)
        case {"type": "json_schema" | "json_object", "schema": dict() | bool() as schema}:
            return Constraint(param, "json_schema", schema)
        case {"type": "json_object"} if "schema" not in stated:
            return Constraint(param, "json_schema", _ANY_OBJECT)
        case {"type": "json_schema" | "json_object"}:
            raise ApiError(f"{param} needs a schema, which is an object", param=param)
    raise ApiError(f"the type of {param} must be text, json_object or json_schema", param=param)
