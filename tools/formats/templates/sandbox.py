"""Runs a chat template in Jinja's sandbox, with transformers' extras and within the limits of a `Budget`."""

import inspect
import json
import pprint
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from io import StringIO
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, ext, nodes, parser, runtime, sandbox, utils, visitor

from .limits import Budget
from .marks import Marks

MAX_SOURCE = 2**18  # characters; compiling cannot be interrupted

_budget: ContextVar[Budget] = ContextVar("budget")


class RefusalError(Exception):
    """The template called `raise_exception`."""


def render(source: str, variables: Mapping[str, Any], marks: Marks) -> str:
    """The template's output, with marks on the control tokens that it wrote. It can raise anything."""
    previous = _budget.set(Budget(variables))
    try:
        return _join(_compile(source, marks).generate(variables))
    finally:
        _budget.reset(previous)


def syntax_fault(source: str, marks: Marks) -> str | None:
    """Say where a template is not Jinja, if it is not."""
    try:
        _compile(source, marks)
    except TemplateSyntaxError as error:
        return f"{error.message} at line {error.lineno}"
    except (OverflowError, RecursionError, SyntaxError) as error:  # it is too long, or nests too deeply
        return str(error)
    return None


@lru_cache(maxsize=8)
def _compile(source: str, marks: Marks) -> Template:
    if len(source) > MAX_SOURCE:
        raise OverflowError(f"its source has over {MAX_SOURCE:,} characters")
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Generation, ext.loopcontrols],
        finalize=_spend,
        optimized=False,  # or constant expressions would be computed here, and kept
    )
    filters = environment.filters | {"tojson": _to_json, "pprint": _pretty}
    environment.filters = {name: _measured_filter(name, function) for name, function in filters.items()}
    environment.filters |= {_SPEND: _spend, _JOIN: _join_as_text}
    del environment.globals["lipsum"]
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, "namespace": _Namespace}

    tree = _Instrumenter(marks).visit(environment.parse(source))
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree)


def _join(pieces: Iterable[str]) -> str:
    budget = _budget.get()
    held = []
    length = 0
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        budget.allow(length)
    return budget.spend("".join(held))


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Measures the results of calls and operators, and the output of macros and blocks."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)

    def call(self, context: runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        method = (
            inspect.unwrap(function) if inspect.isfunction(function) else function
        )  # Jinja wraps `format`
        subject = getattr(method, "__self__", None) if inspect.isroutine(method) else None
        name = "" if subject is None else method.__name__
        arguments = tuple(_as_list(argument) if name == "join" else argument for argument in arguments)
        own_keywords = {
            key: item for key, item in keywords.items() if key not in ("_loop_vars", "_block_vars")
        }
        budget.allow_filter(name, subject, [*arguments, *own_keywords.values()])
        if isinstance(subject, str) and name == "format":
            _MeasuringFormatter(self).vformat(subject, arguments, own_keywords)
        elif isinstance(subject, str) and name == "format_map":
            _MeasuringFormatter(self).vformat(subject, (), *arguments)
        return budget.spend(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.allow_operator(operator, left, right)
        return budget.spend(super().call_binop(context, operator, left, right))

    def getitem(self, obj: Any, argument: Any) -> Any:
        item = super().getitem(obj, argument)
        # What a namespace holds is no part of its size, yet `join(attribute=...)` can collect it.
        return item if isinstance(obj, dict | list) else _budget.get().spend(item)


class _MeasuringFormatter(sandbox.SandboxedFormatter):
    """Runs `str.format`, and checks each field's width before the field is made."""

    length = 0

    def format_field(self, value: Any, format_spec: str) -> Any:
        _budget.get().allow(self.length + sum(map(int, re.findall(r"\d+", format_spec))))
        field = super().format_field(value, format_spec)
        self.length += len(field)
        return field


def _measured_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    position = int(hasattr(function, "jinja_pass_arg"))  # of the subject: Jinja may pass a context before it

    @wraps(function)
    def measured(*given: Any, **keywords: Any) -> Any:
        budget = _budget.get()
        subject, *options = given[position:]
        if name == "join":
            subject = _as_list(subject)
        if name == "format":
            budget.allow_operator("%", str(subject), keywords or tuple(options))
        in_order = [keywords[key] for key in sorted(keywords, key=lambda key: (key != "old", key != "new"))]
        budget.allow_filter(name, subject, [*options, *in_order])
        result = function(*given[:position], subject, *options, **keywords)
        return (
            (budget.spend(item) for item in result) if isinstance(result, Iterator) else budget.spend(result)
        )

    return measured


def _as_list(items: Any) -> Any:
    """The items, in a form that has a length and a size."""
    return list(items) if isinstance(items, Iterator) else items


_SPEND = "tritspec_spend"
_JOIN = "tritspec_join"


@utils.pass_context  # which keeps Jinja from calling it while compiling
def _spend(context: runtime.Context, value: Any) -> Any:
    return _budget.get().spend(value)


@utils.pass_context
def _join_as_text(context: runtime.Context, values: list[Any]) -> str:
    return _join(map(str, values))


class _Instrumenter(visitor.NodeTransformer):
    """Sends through the budget what Jinja would do without asking the sandbox, and marks literal text."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.TemplateData():
                node.data = self._marks.mark(node.data)
            case nodes.Const(value=str()):
                node.value = self._marks.mark(node.value)
            case nodes.For():  # each turn looks at the clock
                node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), _SPEND)))
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), _JOIN)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, _SPEND)
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class _Namespace(utils.Namespace):
    """A namespace can grow after a list that holds it was measured, so it does not print its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Generation(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    data: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    _budget.get().allow(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _join(encoder.iterencode(data))


class _MeasuredText(StringIO):
    def write(self, text: str) -> int:
        _budget.get().allow(self.tell() + len(text))
        return super().write(text)


def _pretty(data: Any) -> str:
    """Jinja's `pprint`, which stops once its indentation has made too much text."""
    text = _MeasuredText()
    pprint.pprint(data, text)
    return text.getvalue().removesuffix("\n")


def _now(pattern: str) -> str:
    _budget.get().allow(256 * len(pattern))  # Python's own bound on the result, whose fields may have widths
    return datetime.now().strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise RefusalError(reason)
