"""Whole models on far more threads than this machine has cores, or than a step has items."""

import numpy as np
import pytest

from tritspec.backends.contract import MAX_ROWS, ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import check_model, tiny_model, tiny_model_names
from tritspec.tools.formats.model import open_model

pytestmark = pytest.mark.slow  # each number of threads cuts the step anew

many_threads = pytest.mark.parametrize("threads", [16, 64])


@many_threads
@pytest.mark.parametrize("name", tiny_model_names())
def test_each_golden_model_keeps_its_bits(name, threads):
    check_model(get_backend("llvm"), tiny_model(name), threads)


def prefill_and_decode(path, backend, threads, memory_budget=None):
    """The single rows come late enough for attention to be split."""
    plan = ModelPlan(open_model(path).checkpoint, context=3 * MAX_ROWS)
    [model] = load_models(get_backend(backend), [plan], threads, memory_budget=memory_budget)
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=2 * MAX_ROWS + 12).tolist()
    logits = []
    full_steps = tokens[:MAX_ROWS], tokens[MAX_ROWS : 2 * MAX_ROWS]
    for piece in *full_steps, *([token] for token in tokens[2 * MAX_ROWS :]):
        logits.append(model.step(chain(piece, logits=len(piece))).logits.copy())
        model.cache.commit(0, range(len(piece)))
    return np.concatenate(logits)


@many_threads
@pytest.mark.parametrize("memory_budget", [None, "1GB"])
def test_full_steps_and_single_rows_have_the_references_bits(tiny, threads, memory_budget):
    expected = prefill_and_decode(tiny, "numpy", 1)
    assert_same_bits(prefill_and_decode(tiny, "llvm", threads, memory_budget), expected)
