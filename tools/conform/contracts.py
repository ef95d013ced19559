"""The one description of each operation: its clause, its dimensions, and how to make its inputs.

The sweep, the Hypothesis strategy, the golden vectors and the benchmark cases all follow from an entry.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...backends.checkpoint import Format
from ...refimpl.arithmetic import Floats, to_half
from ...refimpl.attention import View
from ...refimpl.elementwise import CLAUSES, setting_names
from ...refimpl.operations import OPERATIONS
from ...refimpl.packing import pack_base3, pack_trits
from ...refimpl.rope import rope_frequencies, rope_table
from ...refimpl.sampling import WORD, candidates, token_weights
from ...refimpl.weights import Layout
from .contract import Arguments, Contract, Shape
from .matrices import FORMATS, brief_space, is_complex, is_swept_briefly, random_matrix, steps_of
from .sizes import Dimension, Space
from .source import HARD_MOODS, NOT_FINITE, PLAIN, VARIED, Source

CONTRACTS: list[Contract] = []

WIDTHS = (576, 896, 1536, 2560, 3584, 4864, 6912, 11008, 14336, 28672)
VOCABULARIES = (32000, 49152, 50265, 128256, 151936, 262144)
ROWS = Dimension(5, 2**10, overhead=1)
COLUMNS = Dimension(70, 2**16, WIDTHS)
LONG_ROWS = 2  # of the many rows over a long cache, those that see all of it
LOGITS = Dimension(300, 2**17, VOCABULARIES)


def _contract(
    kernel: str,
    space: Space,
    large: Shape = (130, 14336),
    timed: tuple[Shape, ...] = ((128, 4096),),
    clause: str = "",
    **options: Any,
) -> Callable[[Callable[..., Arguments]], Callable[..., Arguments]]:
    def register(inputs: Callable[..., Arguments]) -> Callable[..., Arguments]:
        CONTRACTS.append(
            Contract(kernel, clause or OPERATIONS[kernel].clause, inputs, space, large, timed, **options)
        )
        return inputs

    return register


def _rowwise(budget: int = 2**19, **dimensions: Dimension) -> Space:
    return Space({"rows": ROWS, "columns": COLUMNS} | dimensions, budget)


def _embed(format: Format, draw: Source, rows: int, columns: int, outputs: int) -> Arguments:
    return random_matrix(draw, format, outputs, columns), draw.landmarks(outputs, rows)


def _linear(format: Format, draw: Source, rows: int, columns: int, outputs: int) -> Arguments:
    return draw.floats(rows, columns), random_matrix(draw, format, outputs, columns)


def _adds_floats(format: Format) -> bool:
    return isinstance(format, Layout) and format.inputs == "float"


def _matrix_space(format: Format, rows: Dimension, budget: int) -> Space:
    """Usually two groups of columns, the second ragged, and outputs that end within a second vector."""
    if is_swept_briefly(format):
        return brief_space(format)
    output_step, column_step = steps_of(format)
    group = min(format.group * format.parts, 256) if isinstance(format, Layout) else 32
    usual = 2 * group if column_step == group else group + 38
    edges = (
        [format.parts * format.group * n + side * column_step for n in (1, 2) for side in (-1, 0, 1)]
        if isinstance(format, Layout) and not format.sub_group
        else []
    )
    real = tuple(size for size in (*WIDTHS, *edges, 2**16 + column_step) if size % column_step == 0)
    most = 2**14 if _adds_floats(format) else 2**16  # their reference takes a hundred times as long
    dimensions = {
        "rows": rows,
        "columns": Dimension(usual, most, real, column_step, overhead=32),
        "outputs": Dimension(18, 2**16, (576, 1536, 11008, 151936), output_step, overhead=24),
    }
    return Space(dimensions, budget // (format.planes if isinstance(format, Layout) else 2))


def _add_format(name: str, format: Format) -> None:
    adds_floats = _adds_floats(format)
    if not is_complex(format):
        space = _matrix_space(format, Dimension(5, 2**9, overhead=40, every=4), budget=2**23)
        register = _contract(
            "embed", space, (130, 1024, 4352), ((128, 4096, 128),), variant=name, format=format
        )
        register(partial(_embed, format))

    if not isinstance(format, Layout):
        clause = "LINEAR-2"
    else:
        clause = "COMPLEX-4" if is_complex(format) else "TERNARY-2" if adds_floats else "LINEAR-1"
    rows = Dimension(5, 2**9, overhead=2 if adds_floats else 24)
    space = _matrix_space(format, rows, budget=2**21 if adds_floats else 2**24)
    timed = tuple((rows, 4096, 8192) for rows in (1, 2, 4, 8, 16))
    register = _contract(
        "linear", space, (3, 4096, 4352), timed, clause, variant=name, format=format, takes_no_rows=True
    )
    register(partial(_linear, format))


for _name, _format in FORMATS.items():
    _add_format(_name, _format)


@_contract("quantize_inputs", _rowwise(2**24, group=Dimension(32, 2**10, (1056, 6912), 32, 32, 3)))
def _quantize_inputs(draw: Source, rows: int, columns: int, group: int) -> Arguments:
    return draw.floats(rows, columns), draw.choice(group, group, 256) if group == 32 else group


@_contract("add", Space(_rowwise().dimensions, 2**19, each_size=(VARIED,) * 2), takes_no_rows=True)
def _add(draw: Source, rows: int, columns: int) -> Arguments:
    is_bias = draw.choice(False, True)
    return draw.floats(rows, columns), draw.floats(columns) if is_bias else draw.floats(rows, columns)


@_contract("rms_norm", _rowwise(2**20, heads=Dimension(1, 2**7)), takes_no_rows=True)
def _rms_norm(draw: Source, rows: int, columns: int, heads: int) -> Arguments:
    return draw.floats(rows, heads * columns), draw.floats(columns), draw.choice(1e-5, 1e-6, 0.0)


@_contract("layer_norm", _rowwise(), takes_no_rows=True)
def _layer_norm(draw: Source, rows: int, columns: int) -> Arguments:
    x = draw.floats(rows, columns)
    return x, draw.floats(columns), draw.floats(columns), draw.choice(1e-5, 1e-12, 0.0)


@_contract(
    "rope",
    Space({"rows": ROWS, "head_dim": Dimension(38, 2**10, (80,), 2), "heads": Dimension(3, 2**8)}, 2**19),
    large=(130, 128, 64),
    timed=((128, 128, 32),),
)
def _rope(draw: Source, rows: int, head_dim: int, heads: int) -> Arguments:
    x = draw.floats(rows, heads * head_dim)
    if draw.choice(True, False):
        return x, draw.floats(rows, 2, head_dim // 2)
    positions = draw.landmarks(draw.choice(2**7, 2**20), rows)
    return x, rope_table(rope_frequencies(head_dim, 1e4).tolist(), positions.tolist())


@_contract(
    "rope",
    Space(
        {"head_dim": Dimension(38, 2**9, (80, 96), 2), "unrotated": Dimension(10, 2**7, (32,))},
        2**14,
        thorough=False,
    ),
    large=(96, 32),
    timed=((96, 32),),
    variant="partial",
    keywords=("unrotated",),
)
def _partial_rope(draw: Source, head_dim: int, unrotated: int) -> Arguments:
    """`head_dim` counts only the rotated dimensions here."""
    return draw.floats(5, 3 * (head_dim + unrotated)), draw.floats(5, 2, head_dim // 2), unrotated


def _formula(arrays: int, settings: int, draw: Source, rows: int, columns: int) -> Arguments:
    first = draw.floats(rows, columns, scale=4)
    others = [draw.floats(rows, columns) for _ in range(1, arrays)]
    return first, *others, *(draw.choice(0.263, 30.0, 0.0) for _ in range(settings))


def _add_formula(formula: Callable[..., Any]) -> None:
    settings = len(setting_names(formula))
    arrays = len(inspect.signature(formula).parameters) - settings
    register = _contract(formula.__name__, _rowwise(), takes_no_rows=arrays == 1)  # as a head may call it
    register(partial(_formula, arrays, settings))


for _declared in CLAUSES:
    _add_formula(_declared)


@_contract("hadamard", _rowwise(columns=COLUMNS._replace(usual=134)))
def _hadamard(draw: Source, rows: int, columns: int) -> Arguments:
    return (draw.floats(rows, columns, scale=4),)


def _attention(
    draw: Source, rows: int, slots: int, kv_heads: int, group_size: int, head_dim: int
) -> Arguments:
    """`group_size` query heads share each KV head."""
    unseen = draw.choice(0, 3)
    queries = draw.floats(rows, kv_heads * group_size * head_dim, scale=2)
    keys = to_half(draw.floats(slots + unseen, kv_heads, head_dim))
    values = to_half(draw.floats(slots + unseen, kv_heads, head_dim))
    views = _views(draw, rows, slots)

    seen = np.arange(slots + unseen) < max(view.prefix for view in views)
    seen[[slot for view in views for slot in view.branch]] = True
    keys[~seen] = values[~seen] = np.nan  # which must have no effect
    return queries, keys, values, views


def _views(draw: Source, rows: int, slots: int) -> list[View]:
    """The rows of a prompt, of a tree after it, or of both in any order. Some row sees the last slot."""
    prompt = [View(max(1, slots - rows + 1 + row)) for row in range(rows)]
    if draw.mood == PLAIN:
        return prompt
    if rows > LONG_ROWS and rows * slots > 2**15:  # the reference would take seconds
        short = _views(draw, rows - LONG_ROWS, min(slots, 2**12 // rows))
        return short + _views(draw, LONG_ROWS, slots)
    prefix = max(0, slots - draw.choice(rows + 1, 9, 150, slots))

    def node() -> View:
        ancestors = prefix + draw.indices(slots - prefix, draw.choice(1, 3, 20, 140))
        return View(prefix, tuple(sorted(set(ancestors.tolist()))))

    sibling = prefix + 1 if prefix + 2 < slots else None
    deepest = View(prefix, tuple(slot for slot in range(prefix, slots) if slot != sibling))
    others = [draw.choice(view, view, node(), node(), View(1 + draw.below(slots))) for view in prompt[2:]]
    mixed = draw.shuffled([*draw.shuffled([View(slots), deepest])[:rows], *others])
    return prompt if rows > 8 and draw.below(3) == 0 else mixed


def _add_attention(head_dim: int, most_slots: int) -> None:
    dimensions = {
        "rows": Dimension(3, 2**8, overhead=1),
        "slots": Dimension(70, most_slots, overhead=40),
        "kv_heads": Dimension(2, 2**5, overhead=1, every=5),
        "group_size": Dimension(2, 2**5, (7,), overhead=2, every=9),
    }
    space = Space(dimensions, budget=2**23 // (head_dim + 32))
    large = (2, 2**22 // max(head_dim, 64) + 100, 2, 4)
    register = _contract("attention", space, large, ((1, 1024), (128, 1024)), variant=str(head_dim))
    register(partial(_attention, head_dim=head_dim))


for _head_dim, _slots in {6: 2**16, 64: 2**13, 80: 2**12, 128: 2**13, 256: 2**12, 512: 2**12}.items():
    _add_attention(_head_dim, _slots)


@_contract(
    "attention",
    Space({"head_dim": Dimension(12, 2**9, (112, 576), every=4)}, 2**10, thorough=False),
    large=(576,),
    timed=((96,),),
    variant="heads",
)
def _attention_heads(draw: Source, head_dim: int) -> Arguments:
    return _attention(draw, rows=5, slots=150, kv_heads=2, group_size=3, head_dim=head_dim)


@_contract(
    "attention",
    Space(
        {
            "rows": Dimension(5, 2**7, overhead=2, every=3),
            "slots": Dimension(150, 2**12, overhead=40, every=1),
            "window": Dimension(70, 2**11, (2047,), overhead=2**11, every=5),
            "group_size": Dimension(1, 3, overhead=4, every=3),
        },
        budget=2**29,
        thorough=False,
    ),
    large=(3, 4200, 2047, 2),
    timed=((1, 4096, 512), (128, 4096, 512)),
    clause="ATTN-2",
    variant="window",
    keywords=("window",),
)
def _windowed_attention(draw: Source, rows: int, slots: int, window: int, group_size: int) -> Arguments:
    queries, keys, values, views = _attention(draw, rows, slots, 2, group_size, head_dim=24)
    unseen = np.ones(len(keys), bool)
    for view in views:
        unseen[view.slots()[-window:]] = False
    keys[unseen] = values[unseen] = np.nan
    return queries, keys, values, views, window


@_contract(
    "attention",
    Space({"slots": Dimension(70, 2**8, every=1)}, 2**8, thorough=False),
    large=(1030,),
    timed=((1024,),),
    variant="scale",
    keywords=("scale",),
)
def _scaled_attention(draw: Source, slots: int) -> Arguments:
    return *_attention(draw, 5, slots, 2, 2, head_dim=24), draw.choice(1 / 64, 1.0, 0.3, 0.0)


def _logits(draw: Source, rows: int, columns: int, winners: int) -> Floats:
    """Few logits decide the result, so the highest go where a kernel may fail to look."""
    logits = draw.floats(rows, columns, scale=4)
    if draw.mood == VARIED:
        for row in logits:
            ids = draw.landmarks(columns, winners)
            row[ids] = 8 + np.abs(row[ids]) * draw.choice(1, 1, 0)
    return logits


@_contract(
    "top_k",
    Space(
        {"rows": ROWS._replace(most=2**8), "columns": LOGITS, "k": Dimension(8, 2**8, (40,), 1, 64)}, 2**24
    ),
    large=(9, 262147),
    timed=((1, 131072), (8, 131072)),
    takes_no_rows=True,
)
def _top_k(draw: Source, rows: int, columns: int, k: int) -> Arguments:
    logits = _logits(draw, rows, columns, winners=k)
    if draw.mood == NOT_FINITE:  # so many that some must be among the k
        banned = draw.indices(columns, logits.size).reshape(logits.shape) > k // 2
        logits[banned] = np.where(logits[banned] > 0, np.nan, -np.inf)
    return logits, k


@_contract(
    "sample",
    Space({"columns": LOGITS}, 2**19, HARD_MOODS * 2, each_size=(VARIED,) * 8 + ("ties", "small")),
    large=(262147,),
    timed=((131072,),),
)
def _sample(draw: Source, columns: int) -> Arguments:
    [logits] = _logits(draw, 1, columns, winners=8)
    logits[np.isnan(logits) | (logits == np.inf)] = -np.inf
    if draw.choice(False, False, False, True):
        logits[draw.indices(columns, columns)] = -np.inf
    if logits.max() == -np.inf:
        logits[-1] = 0
    temperature = draw.choice(0.8, 0.8, 1.0, 1.0, 2.0, 50.0, 0.05, 1e-40, 0.0)
    top_k = draw.choice(0, 0, 0, 0, 1, 40, 1 + draw.below(columns), columns - 1, 10**6)
    top_p = draw.choice(0.9, 0.9, 1.0, 1.0, 1.0, 0.5, 0.999, 0.0)
    min_p = draw.choice(0.0, 0.0, 0.0, 0.0, 0.05, 1e-4, 1.0)
    word = draw.word()
    if draw.mood != PLAIN and np.float32(temperature):
        # A random word hardly notices a weight that is slightly off. One on the border of two tokens does.
        with np.errstate(all="ignore"):
            ends = np.cumsum(token_weights(logits[candidates(logits, top_k, top_p, min_p)], temperature))
        end = int(ends[draw.choice(draw.below(len(ends)), draw.below(len(ends)), len(ends) - 2)])
        border = min(-(-end * WORD // int(ends[-1])), WORD - 1)
        word = draw.choice(word, *[border, max(border - 1, 0)] * 3, draw.choice(0, WORD - 1))
    return logits, word, temperature, top_k, top_p, min_p


def _spoilt(draw: Source, array: Any, *wrong: int) -> Any:
    """The array, under more or fewer leading axes, and in one mood with an element that must be refused."""
    if draw.mood == NOT_FINITE:
        array.flat[draw.choice(*draw.landmarks(array.size, 4))] = draw.choice(*wrong)
    return draw.choice(array, array, array[None], array[:, None], array[0] if len(array) == 1 else array)


_PACKING = Space(
    {"rows": ROWS, "columns": COLUMNS._replace(every=41, real=(*WIDTHS, 79, 80, 81, 159, 160, 161, 321))},
    budget=2**19,
    moods=("extremes", "zeros"),
    each_size=(VARIED, NOT_FINITE),
)


@_contract("pack_base3", _PACKING, takes_no_rows=True)
@_contract("pack_trits", _PACKING, takes_no_rows=True)
def _pack(draw: Source, rows: int, columns: int) -> Arguments:
    return (_spoilt(draw, draw.integers(-1, 1, rows, columns), 2, -2, 3, 127, -128),)


@_contract("unpack_trits", _PACKING, takes_no_rows=True)
def _unpack_trits(draw: Source, rows: int, columns: int) -> Arguments:
    words = pack_trits(draw.integers(-1, 1, rows, columns + draw.choice(0, 0, 7, 40)))
    return _spoilt(draw, words, 3, 3 << 14, 3 << 16, 3 << 30), columns


@_contract("unpack_base3", _PACKING, takes_no_rows=True)
def _unpack_base3(draw: Source, rows: int, columns: int) -> Arguments:
    packed = pack_base3(draw.integers(-1, 1, rows, columns + draw.choice(0, 0, 3, 40)))
    return _spoilt(draw, packed, 243, 243, 250, 255), columns
