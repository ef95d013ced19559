"""Draw what a step of k rows costs each engine.

    tritspec bench -m MODEL.gguf --peer llama.cpp --json > steps.json
    python -m tritspec.tools.bench.chart steps.json steps.png

It needs the `plot` extra.
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...backends.files import replacing


def draw(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, side in report["sides"].items():
        axes.plot(list(map(int, side["step_ms"])), list(side["step_ms"].values()), marker="o", label=name)
    axes.set(xlabel="rows in one step: guesses to verify, or users to serve", ylabel="milliseconds", ylim=0)
    axes.set_title(f"{Path(report['model']).stem}, {report['threads']} threads (lower is better)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def main(report: str | Path, picture: str | Path) -> None:
    figure = draw(json.loads(Path(report).read_bytes()))
    with replacing(Path(picture)) as file:
        figure.savefig(file, format=Path(picture).suffix[1:], dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
