"""Groups the flags that shape an answer: its constraint, and whether the model reasons first."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...refimpl.errors import Error
from ..formats.text import read_text

# llama.cpp's flags of these names take the text itself, which no file's name looks like.
_INLINE_SCHEMA = re.compile(r"\s*\{")
_INLINE_GRAMMAR = re.compile(r".*::=|\s*start\s*:", re.DOTALL)


def _flag(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="The answer")


@dataclass(frozen=True)
class AnswerFlags:
    json_schema: Annotated[
        str | None,
        _flag(
            *("-j", "-jf", "--json-schema", "--json-schema-file"),
            metavar="FILE",
            help="A JSON schema that it must fit, or the schema's text.",
        ),
    ] = None
    grammar: Annotated[
        str | None, _flag("--grammar", "--grammar-file", metavar="FILE", help="Lark or GBNF, or its text.")
    ] = None
    regex: Annotated[str | None, _flag(help="A regular expression that all of it must match.")] = None
    choice: Annotated[list[str] | None, _flag(help="One of the answers that it may be. Repeatable.")] = None
    think: Annotated[
        bool | None, _flag("--think/--no-think", help="Reason before it. By default, as the template has it.")
    ] = None

    def constraint(self) -> dict[str, Any]:
        """Return the field of `SamplingParams` that the flags set, if they set one."""
        flags = {
            "--json-schema": self.json_schema,
            "--grammar": self.grammar,
            "--regex": self.regex,
            "--choice": self.choice or None,
        }
        if len(given := [flag for flag, value in flags.items() if value is not None]) > 1:
            raise Error(f"an answer can have one constraint: drop {given[0]} or {given[1]}")
        if self.json_schema is not None:
            return {"json_schema": _text_or_file(self.json_schema, _INLINE_SCHEMA)}
        if self.grammar is not None:
            return {"grammar": _text_or_file(self.grammar, _INLINE_GRAMMAR)}
        if self.regex is not None:
            return {"regex": self.regex}
        return {"choices": self.choice} if self.choice else {}


def _text_or_file(value: str, inline: re.Pattern[str]) -> str:
    return value if inline.match(value) else read_text(Path(value))
