"""Computes log probabilities and perplexity. They decide no token, so they are plain float64."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.checkpoint import Progress, no_progress
from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from .results import Logprob

PEAK_COLUMNS = 1024

# Given ids and a first position, the logits from that position on, a few rows at a time.
Scorer = Callable[[Sequence[int], int], Iterable[Floats]]


class Perplexity(NamedTuple):
    perplexity: float
    standard_error: float
    tokens: int  # that were scored
    chunks: int
    text_tokens: int  # of the whole text


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def logprob(logits: Floats, token: int, alternatives: int) -> Logprob:
    """Score one token and the likeliest few. This runs for every token, so it makes few passes."""
    count = min(alternatives, len(logits))
    # The n-th highest of the columns' peaks is a floor for the n-th highest logit.
    columns = min(len(logits), max(count, PEAK_COLUMNS))
    peaks = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    peaks.sort()
    likely = np.flatnonzero(logits >= peaks[-max(count, 1)])
    ranked = sorted(zip(logits[likely].tolist(), likely.tolist(), strict=True), key=lambda pair: -pair[0])

    highest = ranked[0][0] if ranked else math.nan
    shifted = np.subtract(logits, highest, dtype=np.float64)
    log_total = float(np.log(np.exp(shifted, out=shifted).sum()))
    top = {other: logit - highest - log_total for logit, other in ranked[:count]}
    return Logprob(token, logits.item(token) - highest - log_total, top)


def perplexity(
    score: Scorer,
    ids: Sequence[int],
    window: int = 512,
    chunks: int | None = None,
    bos: int | None = None,
    progress: Progress = no_progress,
) -> Perplexity:
    """Measure perplexity as llama.cpp does, on the second halves of whole windows that do not overlap."""
    if window < 4:
        raise Error(f"a window of {window} tokens is too short to score: use 4 or more")
    if len(ids) < window:
        raise Error(
            f"the text has {len(ids)} tokens, fewer than one window of {window}: lower -c, or add text"
        )
    chunks = min(chunks or len(ids), len(ids) // window)
    losses: list[float] = []
    for chunk in range(chunks):
        tokens = list(ids[chunk * window : (chunk + 1) * window])
        tokens[0] = tokens[0] if bos is None else bos
        rows = (row for block in score(tokens[:-1], window // 2) for row in block)
        losses += [
            -log_softmax(row)[truth] for row, truth in zip(rows, tokens[window // 2 + 1 :], strict=True)
        ]
        progress("Scoring", chunk + 1, chunks)
    value = float(np.exp(np.mean(losses)))
    error = value * float(np.std(losses)) / math.sqrt(len(losses))
    return Perplexity(value, error, len(losses), chunks, len(ids))
