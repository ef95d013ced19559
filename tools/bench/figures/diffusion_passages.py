"""Chooses the texts of the diffusion benchmark: the starts of paragraphs, with some tokens to mask."""

import re
from typing import NamedTuple

from ....refimpl.errors import Error
from ....refimpl.sampling import random_word
from ...formats.tokenizers.tokenizer import Tokenizer

LENGTH = 48  # tokens
SCATTERED = (7, 14)  # 15% and 30% of them, by turns
GAPS = ((2, 2, 2, 2), (4, 4), (8,))  # by turns
KINDS = ("scattered", "gaps")


class Passage(NamedTuple):
    tokens: list[int]
    masks: dict[str, list[int]]  # the positions to recover, for each kind


def passages(text: str, tokenizer: Tokenizer, count: int) -> list[Passage]:
    """Pick passages from all over a text that has a paragraph on each line."""
    lines = [_plain(line) for line in text.splitlines() if len(line.split()) >= LENGTH]
    starts = [tokenizer.encode(line, add_special=False, parse_special=False)[:LENGTH] for line in lines]
    usable = [ids for ids in starts if len(ids) == LENGTH and "<unk" not in tokenizer.decode(ids)]
    if len(usable) < count:
        raise Error(f"the text has {len(usable)} lines of {LENGTH} words or more, not {count}")
    return [
        Passage(usable[index * len(usable) // count], {"scattered": _scattered(index), "gaps": _gaps(index)})
        for index in range(count)
    ]


def _plain(line: str) -> str:
    """WikiText puts spaces around punctuation, which no model expects."""
    line = re.sub(r" @(.)@ ", r"\1", line.strip())
    line = re.sub(r'" (.*?) "', r'"\1"', line)
    return re.sub(r" (?=[.,;:!?)%]|'s\b)|(?<=[($]) ", "", line)


def _scattered(index: int) -> list[int]:
    shuffled = sorted(range(LENGTH), key=lambda position: random_word(index, 0, position))
    return sorted(shuffled[: SCATTERED[index % len(SCATTERED)]])


def _gaps(index: int) -> list[int]:
    """Place each gap somewhere in its own share of the passage, with text on both sides."""
    sizes = GAPS[index % len(GAPS)]
    share = LENGTH // len(sizes)
    starts = [
        gap * share + 1 + random_word(index, 1, gap) % (share - size - 1) for gap, size in enumerate(sizes)
    ]
    return [start + offset for start, size in zip(starts, sizes, strict=True) for offset in range(size)]
