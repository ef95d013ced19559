"""Whole models on far more threads than this machine has cores, or than a step has items."""

import numpy as np
import pytest

from tritspec.backends.contract import MAX_ROWS, ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import check_model, tiny_model, tiny_model_names
from tritspec.tools.formats.model import open_model

many_threads = pytest.mark.parametrize("threads", [16, 64])


@many_threads
@pytest.mark.parametrize("name", tiny_model_names())
def test_each_golden_model_keeps_its_bits(name, threads):
    check_model(get_backend("llvm"), tiny_model(name), threads)


def prefill_and_decode(path, backend, threads, memory_budget=None):
    plan = ModelPlan(open_model(path).checkpoint, context=256)
    [model] = load_models(get_backend(backend), [plan], threads, memory_budget=memory_budget)
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=MAX_ROWS + 12).tolist()
    logits = []
    for piece in tokens[:MAX_ROWS], *([token] for token in tokens[MAX_ROWS:]):
        logits.append(model.step(chain(piece, logits=len(piece))).logits.copy())
        model.cache.commit(0, range(len(piece)))
    return np.concatenate(logits)


@many_threads
@pytest.mark.parametrize("memory_budget", [None, "1GB"])
def test_a_full_step_and_single_rows_have_the_references_bits(tiny, threads, memory_budget):
    expected = prefill_and_decode(tiny, "numpy", 1)
    assert_same_bits(prefill_and_decode(tiny, "llvm", threads, memory_budget), expected)
