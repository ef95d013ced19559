"""Tells the control tokens that a chat template wrote from the same spellings in its input.

Before a template runs, each reserved spelling in its own string literals is marked: its first character is
replaced by a lone surrogate, which no valid text holds. A mark survives whatever the template does with the
string, and no joining, trimming or replacing of a message can make one.

Some templates build a token from parts, as in `'<|' + role + '|>'`, and that has no mark. So an unmarked
spelling is a token only if the template still writes it when its input lacks that spelling's characters.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from ....refimpl.errors import Error
from ..tokenizers.tokenizer import Span

_MARKS = [chr(point) for point in range(0xD800, 0xDC00)]  # high surrogates, so no two make a pair in JSON
_ANY_MARK = re.compile(f"[{_MARKS[0]}-{_MARKS[-1]}]")
_MASKS = "~^`"  # stand-ins for hidden characters; JSON and HTML escape none of them


@dataclass(frozen=True)
class Marks:
    """The marks of one template."""

    reserved: re.Pattern[str]  # matches every reserved spelling of the vocabulary
    spellings: tuple[str, ...]  # those that have a mark: the first has _MARKS[0], and so on

    @staticmethod
    def for_texts(reserved: re.Pattern[str], texts: Iterable[str]) -> "Marks":
        """Marks for the reserved spellings in a template's source and named tokens."""
        found = sorted({spelling for text in texts for spelling in reserved.findall(text)})
        return Marks(reserved, tuple(found[: len(_MARKS)]))

    def mark(self, text: str) -> str:
        """Trusted text, with its reserved spellings marked. Its length does not change."""

        def marked(found: re.Match[str]) -> str:
            spelling = found[0]
            return (
                _MARKS[self.spellings.index(spelling)] + spelling[1:]
                if spelling in self.spellings
                else spelling
            )

        return self.reserved.sub(marked, text)

    def unmark(self, output: str) -> tuple[str, list[Span]]:
        """A template's output without marks, and the places of the marked spellings that are still whole."""
        spans = []

        def restored(found: re.Match[str]) -> str:
            index = ord(found[0]) - ord(_MARKS[0])
            if index >= len(self.spellings):  # the template's own surrogate, which the tokenizer refuses
                return found[0]
            spelling = self.spellings[index]
            if output.startswith(spelling[1:], found.end()):
                spans.append((found.start(), found.start() + len(spelling)))
            return spelling[0]

        return _ANY_MARK.sub(restored, output), spans

    def unprint(self, output: str, given: list[str]) -> str:
        """Turn back the marks that became escapes, as when a template prints a list of its own strings."""
        for mark, spelling in zip(_MARKS, self.spellings, strict=False):
            printed = ascii(mark)[1:-1]
            if printed in output and not any(printed in text.lower() for text in given):
                output = output.replace(printed, spelling[0])
        return output

    def assembled(self, output: str, render_changed: Callable[[Callable[[str], str]], str]) -> list[Span]:
        """The places of the unmarked spellings in `output` that the template built from its own parts.

        `render_changed(change)` runs the template again, with `change` applied to the strings of its input.
        """
        unmarked = self._unmarked(output)
        if not unmarked:
            return []
        masked_output = render_changed(self._masker("".join(set(unmarked.values()))))
        built = self._unmarked(masked_output)
        if len(masked_output) == len(output) and built.items() <= unmarked.items():
            return list(built)

        # The template treated the masked input differently, so places cannot be compared, but counts can.
        built_counts = Counter(built.values())
        for spelling, count in Counter(unmarked.values()).items():
            if 0 < built_counts[spelling] < count:
                raise Error(
                    f"a message spells the control token {spelling}, which this chat template cannot keep "
                    "apart from its own: remove it from the message"
                )
        return [span for span, spelling in unmarked.items() if built_counts[spelling]]

    def _unmarked(self, output: str) -> dict[Span, str]:
        """The reserved spellings that have no mark and are not part of one that has."""
        blanked = self._marked.sub(lambda found: _MARKS[0] * len(found[0]), output)
        return {found.span(): found[0] for found in self.reserved.finditer(blanked)}

    def _masker(self, characters: str) -> Callable[[str], str]:
        """A function that hides these characters, in either case, outside marked spellings."""
        mask = next((mask for mask in _MASKS if mask not in characters), "\0")
        table = dict.fromkeys(map(ord, characters + characters.swapcase()), mask)

        def hide(text: str) -> str:
            parts = self._marked.split(text)  # other text and marked spellings, by turns
            parts[0::2] = [part.translate(table) for part in parts[0::2]]
            return "".join(parts)

        return hide

    @cached_property
    def _marked(self) -> re.Pattern[str]:
        choices = "|".join(re.escape(self.mark(spelling)) for spelling in self.spellings)
        return re.compile(f"({choices or '(?!)'})")
