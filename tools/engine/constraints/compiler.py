"""Compiles a request's constraint and tools for one model, and remembers the latest results."""

import json
from collections.abc import Hashable
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ....refimpl.errors import Error
from ...formats.field_error import FieldError
from ...formats.replies.arguments.syntax import SYNTAXES
from ...formats.replies.reply import Reply
from ...formats.tokenizers.tokenizer import Tokenizer
from ..params import SamplingParams
from .isolation import checked_grammars
from .lark import lark_terminal
from .matcher import Matcher
from .parts import Grammar, Part, compiled, fault_of
from .reply_grammar import ReplyGrammar

CACHED = 32  # grammars; an agent sends the same tools with every turn


class Compiler:
    """Makes matchers, in the thread that asks. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._cached = lru_cache(CACHED)(self._compile)

    def matcher(self, params: SamplingParams, reply: Reply, scope: Hashable) -> Matcher:
        """Return a new matcher. The time that this takes shows what was cached, so scopes share nothing."""
        tools = reply.tools
        markers = reply.markers(self._tokenizer)
        answer = _answer_part(params)
        syntax = reply.call_format.syntax if reply.call_format else "json"
        quote = (
            " ".join(map(lark_terminal, markers.split(SYNTAXES[syntax].quote))) if syntax in SYNTAXES else ""
        )
        arguments = tuple(
            Part(
                "tools",
                f"the parameters of {tool.place}",
                json.dumps(tool.parameters),
                tool.strict,
                syntax,
                quote,
            )
            for tool in (tools.allowed if tools else ())
        )
        outlines = {}
        if answer and not (tools and tools.required):
            outlines["answer"] = ReplyGrammar(reply, markers).answer()
        if tools and reply.call_format and (tools.allowed or not answer):
            with_text = not answer and not tools.required
            outlines["calls"] = ReplyGrammar(reply, markers).calls(reply.call_format, tools, with_text)
        return self._cached(answer, arguments, tuple(outlines.items()), scope).copy()

    def _compile(
        self,
        answer: Part | None,
        arguments: tuple[Part, ...],
        outlines: tuple[tuple[str, str], ...],
        _: Hashable,
    ) -> Matcher:
        grammars = checked_grammars([*arguments, answer] if answer else arguments)
        named = {
            "calls": [
                each | {"name": f"tool{index}"} for index, each in enumerate(grammars[: len(arguments)])
            ],
            "answer": [each | {"name": "answer"} for each in grammars[len(arguments) :]],
        }
        blamed = {"calls": Part("tools", "the tools", ""), "answer": answer or Part("", "", "")}
        branches = {
            name: self._branch([{"lark_grammar": outline}, *named[name]], blamed[name])
            for name, outline in outlines
        }
        try:
            return Matcher(branches, self._vocabulary)
        except Error as error:
            raise FieldError(str(error), answer.field if answer else "tools") from None

    def _branch(self, grammars: list[Grammar], blamed: Part) -> LLMatcher:
        branch = compiled(self._token_trie, grammars)
        if branch.is_error():
            raise FieldError(f"{blamed.place} cannot be compiled: {fault_of(branch)}", blamed.field)
        return branch

    @cached_property
    def _token_trie(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Tokens(self._tokenizer, self._vocabulary)))


class _Tokens:
    """Shows a tokenizer to llguidance. Control tokens and tags are special, so they never match text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        # Each request has end tokens of its own, or none. So llguidance gets one that no model can write.
        self.eos_token_id = vocabulary
        self.tokens = [*map(tokenizer.token_bytes, range(vocabulary)), b"<end>"]
        self.special_token_ids = [
            *(token for token in tokenizer.reserved_tokens if token < vocabulary),
            vocabulary,
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_exactly(text.decode())


def _answer_part(params: SamplingParams) -> Part | None:
    if not (field := params.constraint):
        return None
    given = getattr(params, field)
    return Part(field, field, given if field in ("regex", "grammar") else json.dumps(given))
