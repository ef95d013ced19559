"""Writes the Lark grammar of a whole reply: free reasoning, and then an answer or tool calls.

The caller's own grammars are only named here, as @answer and @tool0, @tool1 and so on. So each keeps its own
references. `formats/replies/reader.py` takes the same reply apart.
"""

from ...formats.replies.call_formats.format import PLACEHOLDER, CallFormat, bare_opener
from ...formats.replies.markers import Markers
from ...formats.replies.reply import Reply
from ...formats.replies.tools import Toolset
from .lark import lark_literal, lark_terminal


class ReplyGrammar:
    """Collects the rules of one grammar. `answer` or `calls` finishes it."""

    def __init__(self, reply: Reply, markers: Markers) -> None:
        self._reply = reply
        self._markers = markers
        self._rules = ["TEXT: /(?s:.*)/"]

    def answer(self) -> str:
        """Allow the caller's constraint."""
        return self._after_reasoning(f"{self._fixed(self._reply.answer_opener)} @answer", exact=True)

    def calls(self, call_format: CallFormat, tools: Toolset, with_text: bool) -> str:
        """Allow calls, and `with_text` any text before them or in their place."""
        answer_opener = self._fixed(self._reply.answer_opener)
        if not tools.allowed:
            text = "TEXT" if answer_opener else self._text_without_calls(call_format, tools)
            return self._after_reasoning(f"{answer_opener} {text}", exact=False)
        rest = self._call_list(call_format, tools)
        if with_text and call_format.no_call:  # text must follow, or the reply would be empty
            rest = f"({rest} | {self._fixed(call_format.no_call)} /(?s:.*\\S.*)/)"
        text_may_lead = with_text and not answer_opener
        options = [f"{(self._text_until if text_may_lead else self._fixed)(call_format.opener)} {rest}"]
        if with_text:
            options.append(f"{answer_opener} TEXT")
        for call in call_format.bare_calls:
            for index, tool in enumerate(tools.allowed):
                opener = bare_opener(call, tool)
                rest = self._fixed(call.replace("$name", tool.name).removeprefix(opener), index)
                options.append(f"{self._lazy(opener)} {rest}")
        return self._after_reasoning(" | ".join(options), exact=not with_text)

    def _call_list(self, call_format: CallFormat, tools: Toolset) -> str:
        each = [
            self._fixed(call_format.call.replace("$name", tool.name), i)
            for i, tool in enumerate(tools.allowed)
        ]
        self._rules.append("call: " + " | ".join(each))
        more = f"({self._fixed(call_format.between)} call)*" if tools.parallel and call_format.between else ""
        return f"{self._fixed(call_format.start)} call {more} {self._fixed(call_format.end)}"

    def _after_reasoning(self, body: str, exact: bool) -> str:
        """Finish the grammar. An `exact` body is not free text, so it cannot take the gap before it."""
        start = "body"
        if reasoning := self._reply.reasoning:
            rest = f"{self._text_until(reasoning.closer)} {self._fixed(reasoning.gap) if exact else ''}"
            start = (
                f"{rest} body"
                if self._reply.reasoning_is_open
                else f"({self._lazy(reasoning.opener)} {rest})? body"
            )
        return "\n".join([f"start: {start}", f"body: {body}", *self._rules])

    def _fixed(self, text: str, tool: int = 0) -> str:
        """Match a format's text: its markers by their tokens, and its placeholders by what they stand for."""
        meanings = {"$arguments": f"@tool{tool}", "$id": "/[A-Za-z0-9]{9}/", "$space": '" "?'}
        items: list[str] = []
        for part in PLACEHOLDER.split(text):
            pieces = self._markers.split(part)
            items += [meanings[part]] if part in meanings else map(lark_terminal, pieces)
        return " ".join(items)

    def _text_until(self, marker: str) -> str:
        return self._lazy(marker, "TEXT ")

    def _lazy(self, marker: str, before: str = "") -> str:
        """Match a marker at its first chance. A lazy terminal wins over free text, which would go on."""
        first, *rest = self._markers.split(marker)
        lead = before + lark_terminal(first)
        if isinstance(first, str) and (before or not rest):  # or else the token after it decides
            name = f"lazy{len(self._rules)}"
            self._rules.append(f"{name}[lazy]: {lead}")
            lead = name
        return " ".join([lead, *map(lark_terminal, rest)])

    def _text_without_calls(self, call_format: CallFormat, tools: Toolset) -> str:
        """Match any text in which no call begins. Text never matches an opener that is a token."""
        beginnings = list(map(lark_literal, call_format.bare_openers(tools.offered)))
        if self._markers.marked(call_format.opener) == call_format.opener:
            beginnings.append(f"TEXT {lark_literal(call_format.opener)}")
        if not beginnings:
            return "TEXT"
        self._rules.append(f"NO_CALL: TEXT & ~(({' | '.join(beginnings)}) TEXT)")
        return "NO_CALL"
