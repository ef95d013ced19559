"""From what a caller gives, text, ids or messages, to checked token ids."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...refimpl.errors import Error
from ..formats.model import ModelFiles

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Prompts:
    """Threads may share one."""

    def __init__(self, files: ModelFiles, context: int) -> None:
        self._files, self._context = files, context

    def any_ids(self, prompt: Any) -> list[int]:
        is_conversation = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return self.chat_ids(prompt) if is_conversation else self.ids(prompt)

    def ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.checked(self._files.tokenizer.encode(prompt))
        return self.checked(prompt) or self._files.tokenizer.with_bos([])

    def chat_ids(self, messages: Messages, **variables: Any) -> list[int]:
        if self._files.chat_template is None:
            raise Error("this model has no chat template: give it plain text (generate, or --raw)")
        return self.checked(self._files.chat_template.encode(messages, self._files.tokenizer, **variables))

    def prediction_ids(self, prediction: Prompt) -> list[int]:
        if isinstance(prediction, str):
            prediction = self._files.tokenizer.encode(prediction, add_special=False, parse_special=False)
        return self.checked(prediction)

    def checked(self, ids: Iterable[int]) -> list[int]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise Error(f"expected a list of token ids, not {type(ids).__name__}")
        tokens, vocabulary = list(ids), self._files.checkpoint.config.vocabulary
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token < vocabulary:
                raise Error(
                    f"token id {token!r:.60} is outside the vocabulary: ids run from 0 to {vocabulary - 1}"
                )
        return [int(token) for token in tokens]

    def check_length(self, ids: Sequence[int]) -> None:
        if len(ids) > self._context:
            raise Error(
                f"the prompt has {len(ids)} tokens, but the context holds {self._context}: "
                "shorten it, or raise the context (-c)"
            )

    def fewest_tokens(self, text: str) -> int:
        """A bound that costs nothing, by which a huge text can be refused without tokenizing it."""
        return len(text) // self._longest_token

    @cached_property
    def _longest_token(self) -> int:
        tokenizer = self._files.tokenizer
        return max(len(tokenizer.token_bytes(token)) for token in range(tokenizer.size))
