"""Defines the parts of a tokenizer, whichever format it was read from."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

SPACE = "\u2581"  # how SentencePiece spells a space

# Models often end a turn or a file with one of these and name another token as their EOS. llama.cpp stops
# at the same ones.
_END_SPELLINGS = frozenset(
    {
        # The end of a text
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>"),
        f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
        # The end of a turn
        *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "[e~["),
        *("<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|return|>"),
        # The end of a tool call
        *("<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
        # In code models: padding, the next repository, the next file
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
        *("<|file_sep|>", "<|plamo:file_separator|>"),
    }
)

# Gemma's vocabularies have a token for the opening and the closing tag of each of these.
_HTML_TAG = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong"
    "|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)

# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = [*range(256), *_INVISIBLE]  # by code point
_LETTERS = frozenset(map(chr, range(len(_BYTE_OF))))
BYTE_LETTERS = {byte: chr(point) for point, byte in enumerate(_BYTE_OF)}  # the later spelling wins


class SpacePrefix(Enum):
    """Says which stretches of text between added tokens get a space in front before they are encoded.

    The first three are the prepend schemes of tokenizer.json, which skip a stretch that starts with a space.
    """

    NEVER = "never"
    FIRST = "first"  # only the stretch that starts the input
    ALWAYS = "always"
    UNCONDITIONAL = "unconditional"  # SentencePiece's own rule, which doubles a leading space

    def apply(self, text: str, first: bool) -> str:
        """Return a stretch with its prefix. `first` says that it starts the input."""
        if self is SpacePrefix.UNCONDITIONAL:
            return " " + text
        wanted = self is SpacePrefix.ALWAYS or (self is SpacePrefix.FIRST and first)
        return " " + text if wanted and not text.startswith((" ", SPACE)) else text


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
    unknown: int | None  # the token that `encode` gives for a character that it cannot spell
    lacks: Callable[[str], bool] | None  # whether `encode` would drop a character; None if it drops none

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


def end_spellings(spellings: Iterable[str]) -> set[str]:
    """Return those of a vocabulary's spellings that end generation."""
    ends = set(_END_SPELLINGS.intersection(spellings))
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        ends.discard("<|end|>")  # in the Harmony format it only closes the reasoning
    if "<eos>" in ends and ends & {"<end_of_turn>", "<turn|>"}:
        ends.discard("</s>")  # in Gemma it is an HTML tag
    return ends


def html_tags(added: Mapping[str, Added]) -> set[str]:
    """Return the added tokens with which a vocabulary such as Gemma's spells the HTML in ordinary text.

    A vocabulary with only a few such tags gets none: SmolLM3's `<code>` marks a call to a tool.
    """
    if "<blockquote>" not in added:
        return set()
    return set(filter(_HTML_TAG.fullmatch, added))


def byte_level_gaps(ids: Container[str]) -> Callable[[str], bool] | None:
    """Return a test for characters with a byte that has no token, or None if every byte has one."""
    missing = {byte for byte, letter in BYTE_LETTERS.items() if letter not in ids}
    return (lambda character: not missing.isdisjoint(character.encode())) if missing else None


def sentencepiece_gaps(ids: Container[str], byte_fallback: bool) -> Callable[[str], bool]:
    """Return a test for characters that have neither a token nor a token for each byte."""

    def lacks(character: str) -> bool:
        if character.replace(" ", SPACE) in ids:
            return False
        return not (byte_fallback and all(f"<0x{byte:02X}>" in ids for byte in character.encode()))

    return lacks
