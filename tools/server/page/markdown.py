"""Parses Markdown into trees, from which the page builds its elements. No HTML is made on either side.

A node is a string, or an object with a `tag`. Most have `children`. A top-level node also has the `line` on
which it starts, so that the page can send only the end of an answer that is still growing.
"""

import re
import time
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated

from ...wire import ApiError, Json
from ...wire.schema import Body, ListOf, Text, expects, read_body
from ...wire.unsupported import refuse_the_rest

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.ruler import StateBase
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

MAX_TEXTS = 256
MAX_CHARACTERS = 200_000  # of all the texts of a request
MAX_SECONDS = 5  # of CPU time for a request. A short text can stand for a huge table, whose rows are padded.
MAX_DEPTH = 32  # of a tree. Deeper markup is dropped, and its text is kept.

Node = Json | str

# The bounds keep the search for a closing mark that never comes from taking quadratic time.
_MATH = re.compile(
    r"\\\(.{1,500}?\\\) | \\\[.{1,2000}?\\\] | \$\$[^$]{1,2000}\$\$ | \$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?!\w)",
    re.VERBOSE | re.DOTALL,
)


class _MarkdownBody(Body):
    texts: Annotated[ListOf[Text], expects("a list of strings")]


def markdown_trees(body: Json) -> Json:
    """Answer `POST /page/markdown` with the top-level nodes of each text."""
    fields, rest = read_body(_MarkdownBody, body)
    refuse_the_rest(rest)
    if len(fields.texts) > MAX_TEXTS or sum(map(len, fields.texts)) > MAX_CHARACTERS:
        limits = f"{MAX_TEXTS} strings, of {MAX_CHARACTERS} characters in all"
        raise ApiError(f"texts takes at most {limits}: send less at once", 413, "texts")
    environment = {"deadline": time.thread_time() + MAX_SECONDS}
    return {"trees": [_nested(_parser().parse(text, environment)) for text in fields.texts]}


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default", {"html": False})  # CommonMark, with tables and strikethrough
    # A link's definition would be hidden from the reader, and be copied into the reply at each of its uses.
    parser.disable("reference")
    parser.inline.ruler.before("escape", "math", _math)
    parser.block.ruler.before("table", "deadline", _check_deadline)
    parser.inline.ruler.before("text", "deadline", _check_deadline)
    return parser


def _check_deadline(state: "StateBase", *position: object) -> bool:
    """Act as a rule that is tried before every other, and never matches."""
    if time.thread_time() > state.env["deadline"]:
        raise ApiError(f"texts takes over {MAX_SECONDS} seconds to parse: send less at once", 413, "texts")
    return False


def _math(state: "StateInline", silent: bool) -> bool:
    """Keep a TeX formula as it is written. Markdown would take its backslashes and asterisks for markup."""
    found = _MATH.match(state.src, state.pos, state.posMax)
    if found is None:
        return False
    if not silent:
        state.push("math", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _nested(tokens: Iterable["Token"]) -> list[Node]:
    """Turn markdown-it's flat list of opening and closing tokens into nodes."""
    top: list[Node] = []
    open_lists = [top]
    for token in tokens:
        siblings = open_lists[-1]
        if token.nesting < 0:
            open_lists.pop()
        elif token.nesting == 0:
            siblings.extend(_leaves(token))
        elif token.hidden or len(open_lists) > MAX_DEPTH:  # the paragraphs of a tight list are hidden
            open_lists.append(siblings)
        else:
            children: list[Node] = []
            siblings.append(_node(token, token.tag, children=children, **token.attrs))
            open_lists.append(children)
    return top


def _leaves(token: "Token") -> list[Node]:
    match token.type:
        case "inline":
            return _nested(token.children or [])
        case "fence" | "code_block":
            language = "".join(token.info.split()[:1])
            return [_node(token, "pre", text=token.content, language=language)]
        case "code_inline":
            return [_node(token, "code", children=[token.content])]
        case "math":
            return [_node(token, "math", text=token.content)]
        case "image":
            return [_node(token, "img", text=token.content, src=token.attrs["src"])]
        case "softbreak" | "hardbreak" | "hr":
            return [_node(token, token.tag)]
    return [token.content] if token.content else []


def _node(token: "Token", tag: str, **fields: object) -> Json:
    position = {"line": token.map[0]} if token.map and token.level == 0 else {}
    return {"tag": tag, **position, **fields}
