"""Checks a caller's tools and tool choice, which have the shapes of OpenAI's chat API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..field_error import FieldError
from ..templates.messages import JsonCopier

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,256}")  # no format has to escape these
_FIELDS = {
    "parameters": (dict, "a JSON schema"),
    "description": (str, "a string"),
    "strict": (bool, "true or false"),
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    place: str  # as errors name it
    definition: dict[str, Any]  # as the template sees it


@dataclass(frozen=True)
class Toolset:
    offered: tuple[Tool, ...]
    allowed: tuple[Tool, ...]  # those that this reply may call
    required: bool  # whether it must call one
    parallel: bool  # whether it may make several calls


def read_tools(tools: object, choice: object, parallel: object = True) -> Toolset | None:
    """Return what a reply may call, or None if no tool is on offer. Only functions are kept."""
    given = JsonCopier().copy([] if tools is None else tools)
    if not isinstance(given, list):
        raise FieldError(f"tools must be a list, not {type(tools).__name__}", "tools")
    if len(given) > MAX_TOOLS:
        raise FieldError(f"there are {len(given):,} tools, and the most is {MAX_TOOLS}: offer fewer", "tools")
    if not isinstance(parallel, bool):
        raise FieldError(f"parallel_tool_calls must be true or false, not {parallel!r:.60}", "tools")

    offered: dict[str, Tool] = {}
    for index, definition in enumerate(given):
        if tool := _tool(definition, index):
            if tool.name in offered:
                raise FieldError(f"{tool.place} has the name of an earlier tool: rename one", "tools")
            offered[tool.name] = tool

    allowed, required, single = _choice(choice, offered)
    if required and not allowed:
        raise FieldError("tool_choice requires a call, but no function is on offer: add one", "tool_choice")
    if not offered:
        return None
    return Toolset(tuple(offered.values()), allowed, required, parallel and not single)


def _tool(definition: object, index: int) -> Tool | None:
    match definition:
        case {"type": str(kind)} if kind != "function":
            return None  # such as a web search, which the provider would run
        case {"function": {"name": str(name)} as function} if isinstance(definition, dict):
            pass
        case _:
            shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise FieldError(f"tools[{index}] must be {shape}", "tools")

    place = f"tools[{index}] ({name!r:.70})"
    if not _NAME.fullmatch(name):
        raise FieldError(f"{place} needs a name of 1 to 256 letters, digits and _ - . : /", "tools")
    function = {key: field for key, field in function.items() if field is not None}
    for key, (expected, description) in _FIELDS.items():
        if key in function and not isinstance(function[key], expected):
            raise FieldError(f"{place}: {key} must be {description}", "tools")
    strict = function.get("strict", False)
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return Tool(name, parameters, strict, place, {"type": "function", "function": function})


def _choice(choice: object, offered: Mapping[str, Tool]) -> tuple[tuple[Tool, ...], bool, bool]:
    """Return the tools that may be called, whether one must be, and whether one call is the most."""
    match choice:
        case None | "auto" | "required":
            return tuple(offered.values()), choice == "required", False
        case "none":
            return (), False, False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*named]},
        }:
            functions = [_named(each, offered) for each in named if not _is_of_another_type(each)]
            return tuple({tool.name: tool for tool in functions}.values()), mode == "required", False
    return (_named(choice, offered),), True, True


def _named(choice: object, offered: Mapping[str, Tool]) -> Tool:
    match choice:
        case {"function": {"name": str(name)}}:
            if name in offered:
                return offered[name]
            cause = f"names {name!r:.70}, which is not one of the functions in tools"
        case {"type": kind} if kind != "allowed_tools" and _is_of_another_type(choice):
            cause = f"needs a tool of the type {kind!r:.60}, and only functions can be called"
        case _:
            cause = 'must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise FieldError(f"tool_choice {cause}", "tool_choice")


def _is_of_another_type(tool: object) -> bool:
    return isinstance(tool, Mapping) and tool.get("type", "function") != "function"
