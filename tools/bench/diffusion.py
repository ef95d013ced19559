"""Measures how well and how fast each method recovers masked tokens."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ...backends.cpu import default_threads
from ...backends.files import check_writable, marked, replacing, writing
from ...refimpl.errors import Error
from ..diffusion import DEFAULT_PREDICTOR
from ..diffusion.diffuser import Diffuser
from ..formats.model import open_model
from ..formats.text import read_json, read_text
from .figures.diffusion_passages import KINDS, Passage, passages
from .figures.diffusion_peer import transformers_loop
from .figures.script import run_script
from .harness.timing import interleave

BASELINE = "one token a pass"
PEER = "one token a pass, in transformers"
RESAMPLES = 10_000

_BLOCKS = {"spacing": 0, "block": 12, "cache": "prefix"}
RECORD_KEY = "tritspec diffusion benchmark"
METHODS: dict[str, dict[str, Any]] = {
    BASELINE: {"schedule": "llada"},
    "everything in one pass": {"steps": 1},
    "threshold": {"spacing": 0},
    "threshold + spacing (default)": {},
    "threshold + blocks + prefix cache": _BLOCKS,
    "... + speculation": _BLOCKS | {"speculate": True},
    "... + speculation + revision": _BLOCKS | {"speculate": True, "revisions": 1},
    "threshold of 0.3": {"spacing": 0, "threshold": 0.3},
    "threshold of 0.3 + revision": {"spacing": 0, "threshold": 0.3, "revisions": 1, "stable": 0.6},
}

Run = dict[str, Any]  # one method on one passage: `tokens`, and the fields of `DiffusionStats`
Filler = Callable[[list[int | None]], Run]
Trial = dict[str, Any]  # one passage with one kind of mask: `truth`, and `runs` by method


def main(
    text: Annotated[Path, typer.Argument(help="WikiText, or any text with a paragraph on each line.")],
    model: str = DEFAULT_PREDICTOR,
    count: Annotated[int, typer.Option("--passages", min=2)] = 100,
    threads: Annotated[int | None, typer.Option(min=1)] = None,
    peer: Annotated[bool, typer.Option(help="Time the same loop in transformers too.")] = True,
    record: Annotated[Path | None, typer.Option(help="Keeps the trials, for a new run to go on.")] = None,
    seconds: Annotated[float, typer.Option(help="Start no trial after this long.")] = float("inf"),
) -> None:
    deadline = time.monotonic() + seconds
    threads = threads or default_threads()
    setup = {"text": text.name, "model": model, "passages": count, "threads": threads, "peer": peer}
    trials = _recorded(record, setup) if record else {}
    files = open_model(model, mask_predictor=True)
    diffuser = Diffuser(model, threads=threads)
    fillers: dict[str, Filler] = {name: partial(_fill, diffuser, given) for name, given in METHODS.items()}
    if peer:
        fillers[PEER] = transformers_loop(files, threads)
    for fill in fillers.values():
        fill([*files.tokenizer.encode("Warm up", add_special=False), None, None])

    for index, passage in enumerate(passages(read_text(text), files.tokenizer, count)):
        for kind in KINDS:
            if f"{kind} {index}" not in trials and time.monotonic() < deadline:
                trials[f"{kind} {index}"] = run_trial(fillers, passage, kind, index)
    if record:
        with writing(record), replacing(record, inputs=[text]) as file:
            file.write(json.dumps({RECORD_KEY: setup, "trials": trials}).encode())
    for kind in KINDS:
        if own := [trial for name, trial in trials.items() if name.startswith(kind)]:
            print(report(kind, own))


def _recorded(record: Path, setup: Mapping[str, Any]) -> dict[str, Trial]:
    """Read the trials of an earlier run, which must have had the same setup."""
    check_writable(record)
    if not record.exists() or not record.stat().st_size:
        return {}
    earlier = read_json(record) if marked(RECORD_KEY.encode())(record) else {}
    if earlier.get(RECORD_KEY) != setup:
        raise Error(f"{record} is not a record of this benchmark with these settings: name another file")
    trials: dict[str, Trial] = earlier["trials"]
    return trials


def _fill(diffuser: Diffuser, settings: Mapping[str, Any], ids: list[int | None]) -> Run:
    result = diffuser.fill(ids, **settings)
    return {"tokens": result.tokens, **asdict(result.stats)}


def run_trial(fillers: Mapping[str, Filler], passage: Passage, kind: str, turn: int) -> Trial:
    """Run every method on one passage, as round `turn` of the comparison."""
    masks = passage.masks[kind]
    masked = [None if position in masks else token for position, token in enumerate(passage.tokens)]

    def time_method(fill: Filler, _round: int) -> Run:
        start = time.perf_counter()
        run = fill(masked)
        return run | {"seconds": time.perf_counter() - start}

    results = interleave({name: partial(time_method, fill) for name, fill in fillers.items()}, [turn])
    runs = {name: run for name, [run] in results.items()}
    return {"truth": [passage.tokens[position] for position in masks], "runs": runs}


def paired_interval(gains: Sequence[int], masks: Sequence[int]) -> tuple[float, float]:
    """Bootstrap the gain in recovery over the passages, and return its central 95%, in points."""
    draws = np.random.default_rng(0).integers(len(gains), size=(RESAMPLES, len(gains)))
    resampled = 100 * np.array(gains)[draws].sum(axis=1) / np.array(masks)[draws].sum(axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def report(kind: str, trials: Sequence[Trial]) -> str:
    """Write a Markdown table. Counts and seconds are means for one passage."""
    lines = [
        f"\n{kind}: {len(trials)} passages, {sum(len(trial['truth']) for trial in trials)} masks\n",
        "| Method | Passes | Rows | Seconds | Speed-up | Same | Recovered | Gain, in points (95% interval) |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name in *METHODS, PEER:
        if own := [trial for trial in trials if name in trial["runs"]]:
            lines.append(f"| {' | '.join(_cells(name, own))} |")
    return "\n".join(lines)


def _cells(name: str, trials: Sequence[Trial]) -> list[str]:
    def mean(method: str, field: str) -> float:
        return float(np.mean([trial["runs"][method][field] for trial in trials]))

    def matches(method: str, wanted: Sequence[list[int]]) -> list[int]:
        pairs = zip(trials, wanted, strict=True)
        return [int(np.equal(trial["runs"][method]["tokens"], tokens).sum()) for trial, tokens in pairs]

    truths = [trial["truth"] for trial in trials]
    masks = list(map(len, truths))
    right = matches(name, truths)
    same = matches(name, [trial["runs"][BASELINE]["tokens"] for trial in trials])
    gains = np.subtract(right, matches(BASELINE, truths)).tolist()
    low, high = paired_interval(gains, masks)
    return [
        name,
        f"{mean(name, 'passes'):.1f}",
        f"{mean(name, 'rows'):.0f}",
        f"{mean(name, 'seconds'):.3f}",
        f"{mean(BASELINE, 'seconds') / mean(name, 'seconds'):.2f}x",
        *(f"{sum(counts) / sum(masks):.1%}" for counts in (same, right)),
        "" if name == BASELINE else f"{100 * sum(gains) / sum(masks):+.1f} ({low:+.1f} to {high:+.1f})",
    ]


if __name__ == "__main__":
    run_script(main)
