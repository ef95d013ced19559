"""Times a draft tree of four rows that is verified and rolled back, against one such row, on several models.

python -m tritspec.tools.bench.figures.tree_cost HYBRID.gguf PLAIN.gguf
"""

import json
from functools import partial
from statistics import median

from ....backends.contract import Model
from ....refimpl.kv import Row
from ...engine.loading import LoadOptions, load
from ..harness.steps import Ours
from ..harness.timing import interleave, median_ratio, seconds
from .script import run_script

TREE = [Row(token, parent=parent, logits=True) for token, parent in enumerate([-1, 0, 0, 1], 100)]
REPEATS = 3


def _step_seconds(model: Model, rows: int, _round: int) -> float:
    def step() -> None:
        model.step(TREE[:rows])
        model.cache.rollback(0)

    step()
    return median(seconds(step) for _ in range(REPEATS))


def main(models: list[str], depth: int = 512, rounds: int = 15) -> None:
    sizes = 1, len(TREE)
    loaded = {
        name: load(LoadOptions(name, context=depth + len(TREE), draft="none")).target for name in models
    }
    for model in loaded.values():
        Ours(model).run(range(depth), 0)
    turns = {(name, rows): partial(_step_seconds, loaded[name], rows) for name in models for rows in sizes}
    times = interleave(turns, range(rounds))
    report = {
        name: {
            "step_ms": {rows: 1e3 * median(times[name, rows]) for rows in sizes},
            "tree_over_row": median_ratio(times[name, len(TREE)], times[name, 1]),
        }
        for name in models
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    run_script(main)
