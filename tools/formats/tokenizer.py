"""Text to token ids and back."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...refimpl.errors import Error
from .tokenizer_folder import vocabulary_from_folder
from .tokenizer_gguf import vocabulary_from_gguf
from .tokenizer_vocabulary import END_OF_TURN, Vocabulary

# Put inside a spelling, this keeps it from being read as a token. As a lone surrogate it is in no valid text.
BREAK = "\udbfe"


class Tokenizer:
    """A model's tokenizer. Threads may share one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        added = vocabulary.added
        self.size = len(vocabulary.spellings)
        self.bos = vocabulary.bos  # None unless the model wants its sequences to start with one
        self.end_tokens = vocabulary.ends | {added[spelling].id for spelling in END_OF_TURN & added.keys()}
        self._control = frozenset(token.id for token in added.values() if token.control)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each id's bytes, whichever format they came from. Padding ids have none."""
        digest = hashlib.sha256()
        for token, spelling in enumerate(self._vocabulary.spellings):
            if spelling and (data := self.token_bytes(token)):
                digest.update(b"%d %d %b" % (token, len(data), data))
        return digest.hexdigest()[:32]

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` starts the ids with BOS. Without `parse_special`, control tokens stay text."""
        ids = self.encode_escaped(_checked(text) if parse_special else self.escape(text))
        return self.with_bos(ids) if add_special else ids

    def added_token(self, spelling: str) -> int | None:
        """The id of a token such as <mask>, if the vocabulary has it."""
        token = self._vocabulary.added.get(spelling)
        return token.id if token else None

    def textless(self, vocabulary: int) -> set[int]:
        """The ids of a model's vocabulary that are no text: control tokens and padding."""
        spellings = self._vocabulary.spellings
        padding = {token for token in range(vocabulary) if token >= self.size or not spellings[token]}
        return padding | {token for token in self._control if token < vocabulary}

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids after a BOS, if the model wants one and they lack it."""
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def escape(self, text: str) -> str:
        """The text with a BREAK in each spelling of a control token or a tag."""
        text, count = _checked(text), 1
        while count:  # spellings may overlap
            text, count = self._reserved.subn(lambda found: found[0][0] + BREAK + found[0][1:], text)
        return text

    def encode_escaped(self, text: str) -> list[int]:
        """The ids of a text of which some parts came from `escape`."""
        parts = self._added.split(text)  # plain text and spellings, by turns
        tokens = [None, *(self._vocabulary.added[spelling] for spelling in parts[1::2]), None]
        ids = []
        for plain, before, after in zip(parts[0::2], tokens[:-1], tokens[1:], strict=True):
            if before and before.rstrip:
                plain = plain.lstrip()
            if after and after.lstrip:
                plain = plain.rstrip()
            if plain := _checked(plain.replace(BREAK, "")):
                ids += self._vocabulary.encode(plain, before is None)
            if after:
                ids.append(after.id)
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The text, with U+FFFD for bytes that are not UTF-8. `special` keeps control tokens in it."""
        stream = TextStream(self._vocabulary, self._control, special)
        return "".join(map(stream.push, ids)) + stream.flush()

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for: nothing, for a padding id or one outside the vocabulary."""
        return self._vocabulary.token_bytes(token)

    def stream(self, after: Sequence[int] = ()) -> "TextStream":
        """A decoder for the tokens that follow the prompt `after`. It leaves control tokens out."""
        stream = TextStream(self._vocabulary, self._control, special=False)
        for token in after:
            stream.push(token)
        return stream

    @cached_property
    def _added(self) -> re.Pattern[str]:
        return self._pattern(self._vocabulary.added)

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        # Files mark tags such as </think> as ordinary text so that they are shown, but they steer the model.
        return self._pattern(
            spelling
            for spelling, token in self._vocabulary.added.items()
            if token.control or re.fullmatch(r"<.+>|\[.+\]", spelling)
        )

    def _pattern(self, spellings: Iterable[str]) -> re.Pattern[str]:
        """Finds the leftmost of the spellings, and the longest of those that start there."""
        added = self._vocabulary.added
        choices = "|".join(
            rf"(?<!\w){re.escape(spelling)}(?!\w)" if added[spelling].single_word else re.escape(spelling)
            for spelling in sorted(spellings, key=len, reverse=True)
        )
        return re.compile(f"({choices or '(?!)'})(?!{BREAK})")


class TextStream:
    """Decodes a token at a time, and holds back the bytes of a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary, control: frozenset[int], special: bool) -> None:
        self._vocabulary, self._control, self._special = vocabulary, control, special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._prefix = b" " if vocabulary.space_prefix else b""  # what encoding put before the first text

    def push(self, token: int) -> str:
        """The text that this token completes."""
        data = self._vocabulary.token_bytes(token)
        if token in self._control:
            return self._decoder.decode(data) if self._special else ""
        if data:
            data, self._prefix = data.removeprefix(self._prefix), b""
        return self._decoder.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, or else nothing."""
        return self._decoder.decode(b"", final=True)


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    return Tokenizer(vocabulary_from_folder(folder))


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    return Tokenizer(vocabulary_from_gguf(metadata))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise Error(
            f"the text has the lone surrogate U+{code:X} at index {error.start}: give it as UTF-8"
        ) from None
    return text
