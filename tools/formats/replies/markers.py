"""Tells a marker such as <tool_call> from text that only spells it.

Where the vocabulary has a token for a marker, only that token is the marker: a model that quotes its input
writes the same letters with plain tokens. In marked text such a token is one lone surrogate, which no decoded
text holds. Any other marker is matched by its spelling, however it is cut into tokens.
"""

import re
from collections.abc import Iterable

from ..tokenizers.tokenizer import Tokenizer

_FIRST_MARK = 0xDC00


class Markers:
    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        """Give a mark to each control token or tag that these texts spell."""
        self._reserved = tokenizer.reserved
        spellings = sorted({spelling for text in texts for spelling in tokenizer.reserved.findall(text)})
        self._marks = {spelling: chr(_FIRST_MARK + index) for index, spelling in enumerate(spellings)}
        self.tokens = {
            mark: tokenizer.encode(spelling, add_special=False)[0] for spelling, mark in self._marks.items()
        }
        self.marks = {token: mark for mark, token in self.tokens.items()}
        self._shown = {
            ord(mark): tokenizer.decode([token], special=False) for mark, token in self.tokens.items()
        }

    def marked(self, text: str) -> str:
        return self._reserved.sub(lambda found: self._marks.get(found[0], found[0]), text)

    def split(self, text: str) -> list[str | int]:
        """Cut a format's text into its plain stretches and the ids of its markers."""
        parts = re.split("([\udc00-\udfff])", self.marked(text))
        return [self.tokens.get(part, part) for part in parts if part]

    def unmarked(self, text: str) -> str:
        """Decode the markers that turned out to mark nothing: a tag is shown, and a control token is not."""
        return text.translate(self._shown)
