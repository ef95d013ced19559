"""Whole requests under a memory budget."""

import re
import sys
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import tiny_models

from tritspec import LLM, Error, SamplingParams
from tritspec.backends.budget import budget_bytes
from tritspec.refimpl.memory import StreamedCosts
from tritspec.tools.bench import memory
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.engine.llm import engine_of

TOKENS = np.random.default_rng(0).integers(3, len(tiny_models.TOKENS), size=1024).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_folder(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)


def least(make):
    with pytest.raises(Error, match="budget of 1kB is too small") as refusal:
        make(memory_budget="1kB")
    return re.search(r"the least that works is (\w+)", str(refusal.value))[1]


@pytest.mark.parametrize(("context", "expected"), [(None, 256), (1, 1), (300, 300)])
@pytest.mark.parametrize("draft", ["none", "adapld", "model"])
def test_the_least_budget_serves_a_full_context(model, tiny, draft, context, expected):
    make = partial(LLM, model, context=context, draft=draft, draft_model=tiny)
    llm, params = make(memory_budget=least(make)), SamplingParams(max_tokens=None, ignore_eos=True)
    assert llm.context == expected
    prompt, whole = TOKENS[: max(1, expected - 20)], LLM(model, context=expected, draft="none")
    assert llm.generate(prompt, params).tokens == whole.generate(prompt, params).tokens
    # What that request left in the cache has to make way.
    assert_same_bits(llm.logits(TOKENS[:expected]), whole.logits(TOKENS[:expected]))
    with pytest.raises(Error, match="too small"):
        make(memory_budget=budget_bytes(least(make)) - 1000)


def test_the_context_is_the_longest_that_the_budget_holds(model):
    budget = least(partial(LLM, model, context=448))
    assert LLM(model, memory_budget=budget).context == 448
    assert LLM(model, memory_budget=budget_bytes(budget) - 1000).context == 384
    ample = LLM(model, memory_budget="1GiB")
    assert (ample.context, engine_of(ample).loaded.at_once) == (1024, 16)


@pytest.mark.parametrize("with_draft_model", [False, True])
def test_requests_share_steps_and_wait_for_room(model, with_draft_model):
    make = partial(LLM, model, draft_model=model if with_draft_model else None)
    llm = make(context=640, memory_budget=least(partial(make, context=832)))  # a few pages to spare
    sizes = [1, 60, 62, 3, 630, 65, 129, 300, 2, 2, 2, 2, 193, 65, 65, 129]
    prompts = [TOKENS[start : start + size] for start, size in enumerate(sizes)]
    params, step, together = (
        SamplingParams(max_tokens=6, ignore_eos=True),
        engine_of(llm).loaded.target.step,
        [],
    )
    engine_of(llm).loaded.target.step = lambda rows: (
        together.append(len({row.sequence for row in rows})) or step(rows)
    )
    got, expected = (each.generate_many(prompts, params) for each in (llm, make()))
    assert [one.tokens for one in got] == [one.tokens for one in expected]
    assert 1 < max(together) <= engine_of(llm).loaded.at_once < 16


def test_the_planner_hears_how_long_the_disk_took(model):
    llm = LLM(model, memory_budget="1GB")
    costs, engine_of(llm).loaded.target.waited = engine_of(llm).scheduler.speculator.costs, 0.99
    assert isinstance(costs, StreamedCosts)
    for _ in range(10):
        costs.observe(1, 1.0)
    assert costs.seconds(32) < 1.01


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"memory_budget": "lots"}, "such as 600MB"),
        ({"memory_budget": 1, "backend": "numpy"}, "cannot stream"),
    ],
)
def test_a_hopeless_budget_is_refused_before_any_download(arguments, complaint):
    with pytest.raises(Error, match=complaint):
        LLM("no such model", **arguments)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses posix_fadvise")
def test_the_benchmark_races_every_runner_to_the_same_tokens(model, monkeypatch):
    monkeypatch.setattr(memory, "budgets", lambda _: {"some": 10**7})
    report = memory.measure_speeds(model, model, cold=True, tasks=["chat"], tokens=4)
    assert list(report["chat"]) == ["plain", "plain, drafts", "some", "some, drafts", "some, draft model"]
    assert all(figures["identical"] == 1 for figures in report["chat"].values())
    assert report["drafts_a_step"]["some"] == [0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_real_model_stays_within_its_budget(smol, monkeypatch):
    """Its weights are 143 MB, and a full context of its own is 189 MB more."""
    # A spawned process imports its parent's main module, and pytest's memory is not ours.
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    report = memory.measure_peaks(str(smol), None, budget=70_000_000, tokens=4)
    assert report["full context"]["prompt"] > 500
    for case in "first run", "later run", "full context":
        assert report[case]["peak_mb"] <= 70 + 200, report
    assert report["full context"]["peak_mb"] - report["later run"]["peak_mb"] < 30
