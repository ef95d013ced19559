"""Describe signatures and commands as plain data, and find what a change to them would break."""

import enum
import inspect
import pkgutil

import typer.main

from tritspec.tools import cli


def parameters(name):
    """The parameters of a function or a class, such as "*context=None". A star marks keyword-only ones."""
    target = pkgutil.resolve_name(name)
    if not callable(target) or getattr(target, "_is_protocol", False):
        return None
    if isinstance(target, type) and issubclass(target, Exception | enum.Enum):  # Python's own signatures
        return None
    return [_parameter(parameter) for parameter in inspect.signature(target).parameters.values()]


def _parameter(parameter):
    marks = {parameter.KEYWORD_ONLY: "*", parameter.VAR_POSITIONAL: "...", parameter.VAR_KEYWORD: "**"}
    text = (
        marks.get(parameter.kind, "") + parameter.name + "/" * (parameter.kind == parameter.POSITIONAL_ONLY)
    )
    if parameter.default is parameter.empty:
        return text
    if callable(parameter.default) or isinstance(parameter.default, dict):  # their reprs hold addresses
        return f"{text}=a {type(parameter.default).__name__}"
    return f"{text}={parameter.default!r}"


def keeps_callers_working(released, current):
    """Whether the only change is to add keyword-only parameters that have defaults."""
    if released is None or current is None:
        return released == current
    added = [text for text in current if text not in released]
    kept = [text for text in current if text in released]
    return kept == released and all(text.startswith("*") and "=" in text for text in added)


def attributes(name):
    """The public fields, properties and methods of a class."""
    kind = pkgutil.resolve_name(name)
    return {member for member in {*dir(kind), *getattr(kind, "__dataclass_fields__", ())} if member[0] != "_"}


def commands(command=None, name="tritspec"):
    """Each command's words: "--flag", "--option VALUE", and "ARGUMENT 1". A "!" marks a required one."""
    # `record_release.py` runs this on the release, which built its commands on import.
    command = command or typer.main.get_command(cli.make_app() if hasattr(cli, "make_app") else cli.app)
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    words = [f"ARGUMENT {n}{'!' * param.required}" for n, param in enumerate(arguments, 1)]
    for param in command.params:
        if param not in arguments:
            ending = "" if param.is_flag else " VALUE" + "!" * param.required
            words += [spelling + ending for spelling in (*param.opts, *param.secondary_opts)]
    found = {name: words}
    for child, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {child}")
    return found
