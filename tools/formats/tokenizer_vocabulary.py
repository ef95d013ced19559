"""What a tokenizer is made of, whichever format it was read from."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

SPACE = "\u2581"  # how SentencePiece spells a space

# Chat models often end a turn with one of these and name another token as their EOS.
END_OF_TURN = frozenset(
    {
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<eos>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|eot|>",
        "<|im_end|>",
        f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
    }
)

# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = [*range(256), *_INVISIBLE]  # by code point
_LETTERS = frozenset(map(chr, range(len(_BYTE_OF))))


@dataclass(frozen=True)
class Added:
    """A token that is found by its spelling, before the text around it is encoded."""

    id: int
    control: bool
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class Vocabulary:
    spellings: list[str]  # by id; empty for padding
    added: Mapping[str, Added]
    byte_level: bool  # or else spelled as SentencePiece does
    space_prefix: bool  # encoding puts a space before the text
    bos: int | None
    ends: frozenset[int]  # those that the file names
    encode: Callable[[str, bool], list[int]]  # (text between added tokens, whether it comes first)

    def token_bytes(self, token: int) -> bytes:
        spelling = self.spellings[token] if 0 <= token < len(self.spellings) else ""
        added = self.added.get(spelling)
        if self.byte_level and not added and _LETTERS.issuperset(spelling):
            return spelling.translate(_BYTE_OF).encode("latin-1")
        if self.byte_level or (added and added.control):
            return spelling.encode(errors="replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace(SPACE, " ").encode(errors="replace")
