"""Count and merge n-grams in bounded memory: what does not fit waits on disk, as sorted runs."""

import bisect
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ...backends.ngram_table import COUNT, PAD, PAIR_WORDS, TOKEN, Pairs, combine, key_starts
from ...refimpl.errors import Error
from ...refimpl.ngram import STATIC_ORDER
from ..formats.ngram import CacheFile, write_cache
from ..formats.ngram_file import Stamp

RUN = 2**20  # about how many pairs are sorted at once
FAN_IN = 16  # runs that are merged at once


def static_pairs(pieces: Iterable[Sequence[int]]) -> Iterator[Pairs]:
    """A pair of count 1 for each token of one text that has STATIC_ORDER tokens before it (spec NGRAM-2)."""
    tokens: list[int] = []
    for piece in pieces:
        tokens = [*tokens[-STATIC_ORDER:], *piece]
        if len(tokens) > STATIC_ORDER:
            windows = np.lib.stride_tricks.sliding_window_view(tokens, STATIC_ORDER + 1)
            pairs = np.full((len(windows), PAIR_WORDS), PAD, np.int32)
            pairs[:, :STATIC_ORDER], pairs[:, TOKEN], pairs[:, COUNT] = windows[:, :-1], windows[:, -1], 1
            yield pairs


def write_sum(path: Path, blocks: Iterable[Pairs], stamp: Stamp, llama_cpp: bool = False) -> dict[str, int]:
    """Write the cache that holds the sum of some pairs, which may come in any order. Returns its sizes."""
    sizes = {"keys": 0, "pairs": 0}

    def counted() -> Iterator[Pairs]:
        for block in _sorted(blocks, stamp, scratch=path.parent):
            sizes["keys"] += len(key_starts(block))
            sizes["pairs"] += len(block)
            yield block
        if not sizes["pairs"]:
            raise Error(f"there are no n-grams to write: give a text of over {STATIC_ORDER} tokens")

    write_cache(path, counted(), stamp, llama_cpp)
    return sizes | {"bytes": path.stat().st_size}


def _sorted(blocks: Iterable[Pairs], stamp: Stamp, scratch: Path) -> Iterator[Pairs]:
    # The system's temporary folder is often in memory, so the runs go beside the output.
    with tempfile.TemporaryDirectory(prefix=".ngram-", dir=scratch, ignore_cleanup_errors=True) as folder:
        names = (Path(folder, str(number)) for number in itertools.count())

        def spill(run: Iterable[Pairs]) -> Path:
            write_cache(path := next(names), run, stamp)
            return path

        def merged(paths: Sequence[Path]) -> Iterator[Pairs]:
            yield from _merge([CacheFile(path, stamp).blocks() for path in paths])
            for path in paths:
                path.unlink()

        runs = [spill([combine(batch)]) for batch in _batches(blocks)]
        while len(runs) > FAN_IN:
            runs = [*runs[FAN_IN:], spill(merged(runs[:FAN_IN]))]
        yield from merged(runs)


def _batches(blocks: Iterable[Pairs]) -> Iterator[Pairs]:
    batch, size = [], 0
    for block in blocks:
        batch.append(block)
        if (size := size + len(block)) >= RUN:
            yield np.concatenate(batch)
            batch, size = [], 0
    if batch:
        yield np.concatenate(batch)


def _merge(runs: Sequence[Iterator[Pairs]]) -> Iterator[Pairs]:
    """Runs and result alike are sorted blocks that split no key."""
    heads = {run: block for run in runs if (block := next(run, None)) is not None}
    while heads:
        # No later block of any run holds a key up to the least of the last keys.
        last = min(_key(block[-1]) for block in heads.values())
        ready = []
        for run, block in list(heads.items()):
            cut = bisect.bisect_right(block, last, key=_key)
            ready.append(block[:cut])
            if (rest := block[cut:] if cut < len(block) else next(run, None)) is None:
                del heads[run]
            else:
                heads[run] = rest
        yield combine(np.concatenate(ready))


def _key(pair: Pairs) -> list[int]:
    return list(pair[:TOKEN])
