"""Run a chat template in Jinja's sandbox, with transformers' extras and with limits on time and size.

The limits stop a template that runs away. They are no defence against one that is built to exhaust memory:
a single call, such as `center`, can still ask for any amount.
"""

import json
import time
from collections.abc import Mapping, Sized
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, ext, nodes, parser, runtime, sandbox

MAX_SECONDS = 5  # of this thread's CPU time, so a busy machine changes nothing
MAX_LENGTH = 2**26  # of the output and of each variable: several times what the longest context holds
MAX_SOURCE = 2**18  # characters; compiling cannot be interrupted
MAX_BITS = 2**16  # of a product or a power

_DEADLINE, _CHECK = "tritspec.deadline", "tritspec_check"


class RefusalError(Exception):
    """The template called `raise_exception`."""


def render(source: str, variables: Mapping[str, Any]) -> str:
    """A template is a program, so this can raise anything."""
    pieces, length = [], 0
    for piece in _compile(source).generate({**variables, _DEADLINE: time.thread_time() + MAX_SECONDS}):
        pieces.append(piece)
        _check_length(length := length + len(piece))
    return "".join(pieces)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if time.thread_time() > context[_DEADLINE]:
            raise TimeoutError(f"it ran for over {MAX_SECONDS} seconds")
        for value in *arguments, *keywords.values():
            if isinstance(value, str | list | tuple):
                _check_length(len(value))
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        """These two can outgrow memory in one step, so they are checked beforehand."""
        match left, right:
            case (Sized() as items, int(count)) | (int(count), Sized() as items):
                _check_length(len(items) * count)
            case int(), int():
                bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
                if bits > MAX_BITS:
                    raise OverflowError(f"it made a number of over {MAX_BITS} bits")
        return super().call_binop(context, operator, left, right)


class _Generation(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise OverflowError(f"its source has over {MAX_SOURCE:,} characters")
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
    environment.filters["tojson"] = _to_json

    # The sandbox sees only calls, so each turn of a loop and each assignment gets one.
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.body.insert(0, nodes.ExprStmt(_checked(nodes.Const(None))))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _checked(assignment.node)
    extras = {
        _CHECK: lambda value: value,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree, extras)


def _checked(value: nodes.Node) -> nodes.Call:
    return nodes.Call(nodes.Name(_CHECK, "load"), [value], [], None, None)


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise OverflowError(f"it made a text or a list longer than {MAX_LENGTH:,}")


def _to_json(
    data: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(
        data, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: object) -> NoReturn:
    raise RefusalError(reason)
