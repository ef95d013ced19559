"""The roofline of the matrix products, and what k rows cost beside one."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from ...backends.files import replacing
from ...refimpl.errors import Error
from .kernel_run import Figures

COLORS = [colormaps["tab20"](index) for first in (0, 1) for index in range(first, 20, 2)]  # dark ones first
MARKERS = "osD^v<>"


def check_path(path: Path) -> None:
    """Before the benchmarks take their minutes."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise Error(f"cannot draw {path}: end its name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise Error(f"cannot draw {path}: make the folder {path.parent} first")


def save_plot(path: Path, figures: Sequence[Figures], title: str) -> None:
    figure = draw(figures, title)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=130)


def draw(figures: Sequence[Figures], title: str) -> Figure:
    products = [each for each in figures if "operations" in each and each["case"].startswith("full")]
    if not products:
        raise Error("the plot shows matrix products at full size, and none ran: try -- -k 'full and linear'")
    curves: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    for each in sorted(products, key=lambda each: each["rows"]):
        curves[each["contract"].removeprefix("linear-"), each["backend"]].append(each)
    formats, backends = (list(dict.fromkeys(names)) for names in zip(*curves, strict=True))

    legend_columns = 1 + len(curves) // 24
    figure = Figure(figsize=(9 + 2 * legend_columns, 4.8), layout="constrained")
    roofline, cost = figure.subplots(1, 2)
    for (format, backend), points in curves.items():
        color, marker = (
            COLORS[formats.index(format) % len(COLORS)],
            MARKERS[backends.index(backend) % len(MARKERS)],
        )
        roofline.plot(
            [each["operations"] / each["bytes"] for each in points],
            [each["operations"] / each["seconds"] / 1e9 for each in points],
            color=color,
            marker=marker,
            label=f"{format}, {backend}",
        )
        if points[0]["rows"] == 1:
            times = [each["seconds"] / points[0]["seconds"] for each in points]
            cost.plot([each["rows"] for each in points], times, color=color, marker=marker)

    _draw_roof(roofline, products)
    rows = sorted({each["rows"] for each in products})
    cost.plot(rows, rows, ":", color="gray", label="one row at a time")
    _label(roofline, "Roofline", "operations a byte", "billions of operations a second")
    _label(cost, "The cost of k rows", "rows", "time, as a multiple of one row's")
    figure.legend(loc="outside right center", fontsize="small", frameon=False, ncols=legend_columns)
    figure.suptitle(title)
    return figure


def _draw_roof(axes: Axes, products: Sequence[Figures]) -> None:
    bandwidth = products[0]["read_bandwidth"] / 1e9
    peak = max(each["operations"] / each["seconds"] for each in products) / 1e9
    intensities = [each["operations"] / each["bytes"] for each in products]
    corners = sorted([min(intensities) / 1.5, peak / bandwidth, max(intensities) * 1.5])
    label = f"reading at {bandwidth:.1f} GB/s,\nup to the best rate seen"
    axes.plot(
        corners, [min(peak, bandwidth * x) for x in corners], "--", color="black", label=label, zorder=1
    )


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.loglog(base=2)
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
