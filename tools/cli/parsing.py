"""Reads flags more strictly than Typer does, so that none is lost or mistaken for another.

llama.cpp has many flags of several letters behind one dash. Typer would read `-hf` as `-h -f`, and `-fa` as
`-f a`.
"""

import re
from collections import deque
from difflib import get_close_matches
from typing import Any

from typer import TyperException
from typer.core import TyperGroup, TyperOption

# The values of these flags are names from a list, in any case.
_CHOICES = {"--quant", "--inputs", "--draft", "--to", "--peer", "--color", "--schedule", "--score", "--cache"}
# Like numbers and switches, these are settings. A later one overrides an earlier one, such as an alias's.
_SETTINGS = _CHOICES | {"--backend", "--memory-budget", "--gpu-layers"}

_NUMBER = re.compile(r"-?\.?\d[\d.e+-]*")
_PATH = re.compile(r"[^\s=]*[/.][^\s=]*")


class StrictGroup(TyperGroup):
    """Checks the whole command line before Typer parses any of it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _checked(self, ctx, deque(args)))


def _checked(command: Any, context: Any, words: deque[str]) -> list[str]:
    """Return the words of a command and of its subcommand, with each flag and each value on its own."""
    options = [option for option in command.get_params(context) if isinstance(option, TyperOption)]
    flags = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
    for option in options:
        if option.is_flag:
            option.metavar = ""  # or the help shows <bool>, as if a switch took a value
    subcommands = getattr(command, "commands", {})
    takes_any_word = command.context_settings.get("ignore_unknown_options", False)

    checked: list[str] = []
    earlier: dict[TyperOption, str] = {}
    while words:
        word = words.popleft()
        if word == "--":
            return [*checked, word, *words]
        if word in subcommands:
            return [*checked, word, *_checked(subcommands[word], context, words)]
        name, value = _split(word, flags)
        if name not in flags:
            is_flag = word.startswith("-") and word != "-"
            if is_flag and not (takes_any_word and word[:2] not in flags):
                raise _unknown(name, flags)
            checked.append(word)
        elif flags[name].is_flag:
            if value is not None:
                raise TyperException(f"{name} is a switch, and takes no value")
            checked.append(name)
        else:
            value = _next_value(name, words, flags) if value is None else value
            checked += [name, _accepted(name, flags[name], value, earlier)]
    return checked


def _split(word: str, flags: dict[str, TyperOption]) -> tuple[str, str | None]:
    """Part a flag from a value that is joined to it. With no `=`, only a number or a path may be."""
    name, equals, value = word.partition("=")
    if name not in flags and word[:2] in flags and not flags[word[:2]].is_flag:
        joined = word[2:]
        if _NUMBER.fullmatch(joined) or _PATH.fullmatch(joined):
            return word[:2], joined
    return name, value if equals else None


def _next_value(name: str, words: deque[str], flags: dict[str, TyperOption]) -> str:
    if not words:
        raise TyperException(f"{name} needs a value")
    if words[0] in flags:
        raise TyperException(
            f"{name} needs a value before {words[0]}; if that is it, write {name}={words[0]}"
        )
    return words.popleft()


def _accepted(name: str, option: TyperOption, value: str, earlier: dict[TyperOption, str]) -> str:
    """Return the value as the command takes it, unless it would push out a text, a file or a model."""
    is_setting = option.type_descriptor.annotation in (int, float) or not _SETTINGS.isdisjoint(option.opts)
    first = earlier.setdefault(option, value)
    if first != value and not option.multiple and not is_setting:
        raise TyperException(f"{name} is given twice, and the first value would be lost: keep one")
    return value if _CHOICES.isdisjoint(option.opts) else value.lower()


def _unknown(name: str, flags: dict[str, TyperOption]) -> TyperException:
    if any(character.isspace() for character in name):
        return TyperException(f"{name!r:.40} is not a flag: put -- before a text that starts with a dash")
    similar = get_close_matches(name[:40], flags, n=1, cutoff=0.75)
    return TyperException(f"there is no flag {name:.40}" + (f": try {similar[0]}" if similar else ""))
