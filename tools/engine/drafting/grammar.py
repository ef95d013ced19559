"""Follows the drafts through a request's grammar, which rules some guesses out and makes others certain."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ....refimpl.acceptance import Guess
from ....refimpl.tree import Path
from ...formats.tokenizers.tokenizer import Tokenizer
from .drafter import Drafter, Verified

if TYPE_CHECKING:
    from ..constraints.matcher import Matcher

FORCED = "grammar forced"
LIKELY = "grammar likely"  # its text is forced, but the model may join it to what follows


class _Node(NamedTuple):
    matcher: "Matcher"
    forced: list[int]  # the next tokens
    forced_text: bytes


class GrammarDrafter(Drafter):
    """Works on copies of the request's matcher, so drafts cannot change what that one does."""

    def __init__(self, matcher: "Matcher", tokenizer: Tokenizer, offers_forced: bool) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._offers_forced = offers_forced
        self._nodes: dict[Path, _Node] = {}

    def guesses(self, path: Path) -> Sequence[Guess]:
        node = self._node(path)
        if not self._offers_forced:
            return ()
        if node.forced:
            return [Guess(node.forced[0], FORCED)]
        usual = (
            self._tokenizer.encode_exactly(node.forced_text.decode(errors="ignore"))
            if node.forced_text
            else []
        )
        return [Guess(token, LIKELY) for token in usual[:1]]

    def possible(self, path: Path, guesses: Sequence[Guess]) -> list[Guess]:
        """Keep the guesses that the grammar allows after `path`."""
        node = self._node(path)
        if node.forced:
            return [guess for guess in guesses if guess.token == node.forced[0]]
        allowed = {token for token in {guess.token for guess in guesses} if node.matcher.admits(token)}
        return [guess for guess in guesses if guess.token in allowed]

    def observe(self, step: Verified) -> None:
        self._nodes = {}

    def _node(self, path: Path) -> _Node:
        if path not in self._nodes:
            parent = self._nodes[path[:-1]] if path else None
            matcher = (parent.matcher if parent else self._matcher).copy()
            if path:
                matcher.follow(path[-1])
            rest = parent.forced[1:] if parent else []
            self._nodes[path] = _Node(matcher, rest, b"") if rest else _Node(matcher, *matcher.forced())
        return self._nodes[path]
