"""Draws a real matrix as two complex ones, whose entries are rounded to 1, i, -1 or -i in stages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...refimpl.arithmetic import Bytes, Floats
from ...refimpl.errors import Error
from ...refimpl.widely_linear import PARTS, from_signs, round_phases, to_real, to_signs, to_widely_linear
from .picture import Cell, Picture, Span
from .reading import bounded, read_numbers

EXAMPLE = """ 0.9 -0.4  0.2 -0.7  0.1  1.2;  -0.3  0.8 -1.1  0.5 -0.9  0.3;   0.6  0.1 -0.5 -1.3  0.7 -0.2;
              1.0 -0.8  0.6  0.3 -1.2  0.6;  -0.1  0.5  0.9 -0.6  0.2 -0.4;  -0.7  1.1 -0.2  0.8  0.6 -1.0"""
MAX_SIDE = 8
MAX_STAGES = 8
REACH = 6  # cells from the origin to the edge of a plane
BAR = 30  # columns of an error of 100%
LETTERS = "abcdefghjklmnpqr"  # i is taken
ARROWS = {(1, 0): "→", (0, 1): "↑", (-1, 0): "←", (0, -1): "↓"}


def explain(matrix: str | None = None, stages: int = 4) -> Picture:
    if not 1 <= stages <= MAX_STAGES:
        raise Error(f"--stages must be from 1 to {MAX_STAGES}, not {stages}")
    real = _read_matrix(EXAMPLE if matrix is None else matrix)
    blocks = to_widely_linear(real)
    parts = blocks.reshape(PARTS, -1)  # one scale for each part of the whole matrix
    rounded = round_phases(parts, stages, np.float32)

    picture = Picture()
    picture.heading("One real matrix is two complex ones", to_widely_linear)
    picture.say("""Take the halves of x as its real and imaginary parts, and those of y too.
        Then the real product y = A x is exactly y = U x + W conj(x). Here A is:""")
    picture.table([], [["", *(f"{value:.3g}" for value in row)] for row in real], right=True)

    picture.heading("Each entry takes the nearest of four phases", to_signs)
    picture.say("→ is 1, ↑ is i, ← is -1 and ↓ is -i. Letters are entries, and * is several.")
    _draw_planes(picture, parts)
    _draw_entries(picture, parts, [trits for trits, _ in rounded])

    picture.heading("Each stage rounds what is left", round_phases)
    picture.say("""Two bits for U and two for W stand for four entries of A, so a stage costs one bit a
        weight, and four scales. The error is |A - rounded A| / |A|.""")
    rows: list[list[Cell]] = []
    total = np.zeros_like(blocks)
    exact = real.astype(np.float64)
    for stage, (trits, scales) in enumerate(rounded, 1):
        total += (trits * scales).reshape(blocks.shape)
        error = float(np.linalg.norm(exact - to_real(total)) / np.linalg.norm(exact))
        bar = Span("■" * round(BAR * min(error, 1)), "mark")
        rows.append([stage, *(f"{scale:.2g}" for scale in scales[:, 0]), f"{100 * error:.3g}%", bar])
    picture.table(["stage", "Re U", "Im U", "Re W", "Im W", "error"], rows)
    return picture


def _read_matrix(text: str) -> Floats:
    rows = [
        read_numbers(row, "a row", MAX_SIDE) for row in bounded(text, "the matrix").split(";") if row.strip()
    ]
    sides = range(2, MAX_SIDE + 1, 2)
    if len(rows) not in sides or len(rows[0]) not in sides or len({len(row) for row in rows}) > 1:
        raise Error(f'the matrix needs even sides, of {MAX_SIDE} at most, and equal rows: try "1 -2; 2 1"')
    if not np.any(rows):
        raise Error("a matrix of zeros has no phases: give one with an entry that is not 0")
    return np.stack(rows)


def _plane(points: NDArray[np.intp]) -> list[list[Span]]:
    """Draw points [entries, 2] on their sectors, by asking the reference for each cell's phase."""
    steps = np.arange(-REACH, REACH + 1)
    grid = np.stack(np.meshgrid(steps, steps[::-1]))  # [2, rows, columns]
    plane = [
        [Span(ARROWS[real, imaginary], "faint" if real else "mark") for real, imaginary in row]
        for row in np.moveaxis(from_signs(to_signs(grid)), 0, -1)
    ]
    for letter, (right, up) in zip(LETTERS, points, strict=False):
        alone = (points == (right, up)).all(axis=1).sum() == 1
        plane[REACH - up][REACH + right] = Span(letter if alone else "*", "bold")
    return plane


def _draw_planes(picture: Picture, parts: Floats) -> None:
    cells = np.rint(parts / (np.abs(parts).max() or 1) * REACH).astype(np.intp)
    picture.line()
    picture.line(Span(f"{'U':^{4 * REACH + 1}}{' ' * 8}{'W':^{4 * REACH + 1}}", "faint"))
    for u, w in zip(_plane(cells[:2].T), _plane(cells[2:].T), strict=True):
        picture.flow([*u, " " * 6, *w])


def _draw_entries(picture: Picture, parts: Floats, stages: Sequence[Bytes]) -> None:
    def describe(real: int, entry: int) -> list[Cell]:
        phases = (ARROWS[trits[real, entry], trits[real + 1, entry]] for trits in stages)
        return [f"{parts[real, entry]:+.2g}{parts[real + 1, entry]:+.2g}i", Span(" ".join(phases), "mark")]

    rows = [[Span(LETTERS[i], "bold"), *describe(0, i), *describe(2, i)] for i in range(parts.shape[1])]
    picture.table(["", "U", "stages", "W", "stages"], rows)
