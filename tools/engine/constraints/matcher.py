"""Follows one output through its grammar, a token at a time."""

import time
from collections.abc import Collection
from copy import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ....refimpl.errors import Error
from .parts import fault_of

MAX_MASK_SECONDS = 0.5  # of the CPU; masks are made in the step that every request shares
MAX_SLOW_MASKS = 2  # since a garbage collection in a large program can land in any mask


class Matcher:
    """Knows which tokens may come next.

    A reply that may be a constrained answer or tool calls has a branch for each, until its text rules one
    out. In one grammar their terminals would compete: a bare call's `{"name"` would shut out an answer's `{`.
    """

    def __init__(self, branches: dict[str, LLMatcher], vocabulary: int) -> None:
        self._branches = branches
        self._vocabulary = vocabulary
        self._slow_masks = 0
        self._mask = self._next_mask()

    def copy(self) -> Self:
        twin = copy(self)
        twin._branches = {name: branch.deep_copy() for name, branch in self._branches.items()}
        return twin

    @property
    def is_accepting(self) -> bool:
        """Tell whether the output may end here."""
        return any(branch.is_accepting() for branch in self._branches.values())

    @property
    def is_finished(self) -> bool:
        """Tell whether it must."""
        return not self._mask.any()

    @property
    def may_call(self) -> bool:
        return "calls" in self._branches

    def allowed(self, end_tokens: Collection[int]) -> NDArray[np.bool_]:
        """Return the mask of the next token, as bool [vocabulary]."""
        mask = self._mask.copy()
        if self.is_accepting:
            mask[list(end_tokens)] = True
        return mask

    def advance(self, token: int) -> None:
        """Take a token that the mask allowed, and make the next mask."""
        start = time.thread_time()
        self.follow(token)
        self._mask = self._next_mask()
        self._slow_masks += time.thread_time() - start > MAX_MASK_SECONDS
        if self._slow_masks > MAX_SLOW_MASKS:
            raise Error(f"the grammar takes over {MAX_MASK_SECONDS} seconds for one token: simplify it")

    def keep_only_calls(self) -> None:
        """Drop the answer's branch, once the text has been read as a call."""
        if self._branches.pop("answer", None):
            self._mask = self._next_mask()

    def follow(self, token: int) -> None:
        """Take a token and make no mask, as a copy that follows drafts does."""
        self._branches = {
            name: branch
            for name, branch in self._branches.items()
            if branch.try_consume_tokens([token]) or branch.is_error()
        }

    def admits(self, token: int) -> bool:
        """Tell whether a token's text may come next. The mask may still want it spelt another way."""
        return token < self._vocabulary and any(
            each.validate_tokens([token]) for each in self._branches.values()
        )

    def forced(self) -> tuple[list[int], bytes]:
        """Return the tokens that must come next, and the text that must, which can be a little longer."""
        if len(self._branches) != 1:
            return [], b""
        [branch] = self._branches.values()
        text = branch.compute_ff_bytes()
        return branch.compute_ff_tokens() if text else [], text

    def _next_mask(self) -> NDArray[np.bool_]:
        mask = np.zeros(self._vocabulary, np.bool_)
        for branch in self._branches.values():
            bits = np.frombuffer(branch.compute_bitmask(), np.uint8)
            if branch.is_error():  # it then allows only the end, which would pass for a finished answer
                raise Error(f"the grammar cannot go on ({fault_of(branch)}): simplify it")
            mask |= np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(np.bool_)
        if not mask.any() and not self.is_accepting:
            raise Error("the grammar has reached a place from which no token leads on: check its rules")
        return mask
