"""Lines of coloured text, 80 columns wide, for a terminal or an SVG file."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from rich.cells import cell_len, set_cell_size

COLUMNS = 80
FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, MARGIN = 15, 9, 18, 18  # pixels
FONTS = "'DejaVu Sans Mono',Menlo,'Liberation Mono','Courier New',monospace"

# Colour only repeats what the text says, so a picture loses nothing in a pipe.
Ink = Literal["plain", "bold", "faint", "good", "bad", "mark"]
ANSI: dict[Ink, int] = {"plain": 0, "bold": 1, "faint": 2, "good": 32, "bad": 31, "mark": 36}
CSS: dict[Ink, str] = {
    "plain": "fill:#1f2328",
    "bold": "font-weight:bold",
    "faint": "fill:#7d858f",
    "good": "fill:#14803c",
    "bad": "fill:#c9252d",
    "mark": "fill:#0860ca",
}
# This also tells our pictures from other SVG files, which `--svg` must not replace.
STYLE = f"<style>{''.join(f'.{ink}{{{rule}}}' for ink, rule in CSS.items())}</style>"


class Span(NamedTuple):
    text: str
    ink: Ink = "plain"


Cell = Span | str | int


def inert(text: str) -> str:
    """Spell out whatever could drive a terminal, reverse the line or be illegal in XML."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def clip(text: str, columns: int) -> str:
    text = inert(text)
    return text if cell_len(text) <= columns else set_cell_size(text, columns - 1).rstrip() + "…"


class Picture:
    def __init__(self) -> None:
        self.lines: list[list[Span]] = []

    def line(self, *cells: Cell) -> None:
        self.lines.append([_span(cell) for cell in cells])

    def heading(self, title: str, function: Callable[..., Any]) -> None:
        """Start a section, and name the reference function that it shows."""
        name = f"{function.__module__.partition('.')[2]}.{function.__qualname__}"
        if self.lines:
            self.line()
        self.line(Span(title, "bold"), " " * (COLUMNS - cell_len(title) - len(name)), Span(name, "faint"))

    def flow(self, cells: Iterable[Cell]) -> None:
        """Fill lines with the cells, one space apart."""
        room = 0
        for span in map(_span, cells):
            if cell_len(span.text) >= room:
                self.line(span)
                room = COLUMNS - cell_len(span.text)
                continue
            line, room = self.lines[-1], room - 1 - cell_len(span.text)
            if line[-1].ink == span.ink:
                line[-1] = Span(f"{line[-1].text} {span.text}", span.ink)
            else:
                line += [Span(" "), span]

    def say(self, paragraph: str, ink: Ink = "plain") -> None:
        self.flow(Span(word, ink) for word in paragraph.split())

    def table(
        self,
        header: Sequence[str | int],
        rows: Iterable[Sequence[Cell]],
        right: bool = False,
        title: str = "",
    ) -> None:
        """Columns are aligned to the left. With `right`, only the first is. A short row ends in blanks."""
        grid = [
            [Span(str(name), "faint") for name in header],
            *([_span(cell) for cell in row] for row in rows),
        ]
        columns = zip_longest(*grid, fillvalue=Span(""))
        widths = [max(cell_len(span.text) for span in column) for column in columns]
        gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= COLUMNS else 1
        self.line()
        if title:
            self.line(Span(title, "bold"))
        for row in filter(None, grid):
            cells: list[Cell] = []
            for index, (span, width) in enumerate(zip(row, widths, strict=False)):
                padding = " " * (width - cell_len(span.text))
                cells += [" " * gap, padding, span] if right and index else [" " * gap, span, padding]
            self.line(*cells[1:])

    def text(self, colour: bool = False) -> str:
        def paint(span: Span) -> str:
            return f"\x1b[{ANSI[span.ink]}m{span.text}\x1b[0m" if colour and ANSI[span.ink] else span.text

        return "".join("".join(map(paint, line)).rstrip() + "\n" for line in self.lines)

    def svg(self) -> str:
        width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, len(self.lines) * CELL_HEIGHT + 2 * MARGIN
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            f' viewBox="0 0 {width} {height}" font-family="{FONTS}" font-size="{FONT_SIZE}">',
            STYLE,
            '<rect width="100%" height="100%" rx="6" fill="#f6f8fa"/>',
        ]
        for row, line in enumerate(self.lines):
            # Each span is placed by its column, so tables line up in whatever font the viewer has.
            column, spans = 0, ""
            for text, ink in line:
                if text.strip():
                    spans += f'<tspan x="{MARGIN + column * CELL_WIDTH}" class="{ink}">{escape(text)}</tspan>'
                column += cell_len(text)
            if spans:
                baseline = MARGIN + row * CELL_HEIGHT + FONT_SIZE
                parts.append(f'<text y="{baseline}" xml:space="preserve">{spans}</text>')
        return "\n".join([*parts, "</svg>\n"])


def _span(cell: Cell) -> Span:
    """Every cell enters a picture through here."""
    text, ink = cell if isinstance(cell, Span) else Span(str(cell))
    return Span(inert(text), ink)
