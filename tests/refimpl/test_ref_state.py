"""The ledger's rules for windows and recurrent state, and the models that need them."""

import numpy as np
import pytest

from tritspec import Error
from tritspec.backends.contract import Backend
from tritspec.backends.registry import load_models
from tritspec.refimpl.decoder import decoder, weight_shapes
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.kv import RECENT, KVCache, Ledger, Row, chain
from tritspec.refimpl.state import KeysAndValues, Recurrent
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import given_hidden, tiny_model

FULL = {0: KeysAndValues(1, 2)}
WINDOWED = FULL | {1: KeysAndValues(1, 2, window=3)}
RECURRENT = FULL | {"memory": Recurrent((2,))}


def read(ledger, count, checkpoint=False):
    ledger.place(chain([0] * count))
    ledger.commit(0, range(count))
    if checkpoint:
        ledger.checkpoint(0)


def resumable_lengths(ledger):
    return sorted({ledger.resumable(0, length) for length in range(ledger.length(0) + 3)})


@pytest.mark.parametrize(
    ("states", "lengths"),
    [(FULL, range(206)), (WINDOWED, [0, 5, *range(205 - RECENT, 206)]), (RECURRENT, [0, 5, 205])],
)
def test_a_sequence_resumes_where_its_state_survives(states, lengths):
    ledger = Ledger(300, states=states)
    read(ledger, 5, checkpoint=True)
    read(ledger, 200)
    assert resumable_lengths(ledger) == list(lengths)


def test_cutting_back_does_not_bring_a_window_back():
    ledger = Ledger(300, states=WINDOWED)
    read(ledger, 200)
    ledger.truncate(0, 100)
    read(ledger, 1)
    assert resumable_lengths(ledger) == [0, *range(200 - RECENT, 102)]


def test_a_fifth_checkpoint_drops_the_second_and_a_cut_drops_those_past_it():
    ledger = Ledger(30, states=RECURRENT)
    for _ in range(5):
        read(ledger, 2, checkpoint=True)
    ledger.checkpoint(0)  # one that is there already drops none
    assert resumable_lengths(ledger) == [0, 2, 6, 8, 10]
    ledger.truncate(0, 6)
    read(ledger, 5)
    assert resumable_lengths(ledger) == [0, 2, 6, 11]


def test_a_refused_cut_or_checkpoint_changes_nothing():
    ledger = Ledger(30, states=RECURRENT)
    read(ledger, 4)
    ledger.place([Row(0)])
    with pytest.raises(Error, match="the state after 3 positions is gone"):
        ledger.truncate(0, 3)
    with pytest.raises(Error, match="while rows are pending"):
        ledger.checkpoint(0)
    assert (ledger.used(0), resumable_lengths(ledger)) == (5, [0, 4])


@pytest.mark.parametrize("states", [WINDOWED, RECURRENT])
@pytest.mark.parametrize("row", [Row(0, visible=2), Row(0, rewrites=0)])
def test_a_row_sees_only_its_ancestors(states, row):
    ledger = Ledger(8, states=states)
    read(ledger, 2)
    with pytest.raises(Error, match="sees only its ancestors"):
        ledger.place([row])


def loaded(name):
    [model] = load_models(Backend("numpy"), [tiny_model(name).plan])
    return model


def feed(model, tokens, sequence=0):
    logits = model.step(chain(tokens, sequence)).logits
    model.cache.commit(sequence, range(len(tokens)))
    return logits


@pytest.mark.parametrize("name", ["lfm2", "qwen35", "gemma4"])
def test_a_path_through_a_tree_gets_the_state_of_plain_text(name):
    model = loaded(name)
    expected = feed(model, [3, 14, 15, 9], sequence=1)
    model.step([Row(3), Row(40, parent=0), Row(14, parent=0)])
    model.step([Row(41, parent=1), Row(15, parent=2), Row(42, parent=4)])
    model.cache.commit(0, [0, 2, 4])
    model.step([Row(43)])
    model.cache.rollback(0)
    assert_same_bits(feed(model, [9]), expected)
    np.testing.assert_equal(model.cache.snapshot(0), model.cache.snapshot(1))


def test_a_checkpoint_and_a_snapshot_bring_a_recurrent_state_back():
    model = loaded("qwen35")
    first = feed(model, [3, 14])
    model.cache.checkpoint(0)
    model.cache.restore(1, model.cache.snapshot(0))
    expected = feed(model, [15, 9])
    model.cache.truncate(0, 2)
    assert_same_bits(feed(model, [15, 9]), expected)
    assert_same_bits(feed(model, [15, 9], sequence=1), expected)
    assert [model.cache.resumable(sequence, 3) for sequence in (0, 1)] == [2, 0]
    model.cache.truncate(0, 0)
    assert_same_bits(feed(model, [3, 14]), first)


def test_a_snapshot_has_zeros_before_a_window_and_is_refused_by_another_model():
    model = loaded("gemma4")
    feed(model, list(range(11)))
    snapshot = model.cache.snapshot(0)
    assert model.config.windows[:2] == (8, 0)
    assert {layer: int(array.any(axis=(0, 2)).sum()) for layer, array in snapshot.items()} == {0: 8, 1: 11}
    for other in "lfm2", "llama":
        with pytest.raises(Error, match="of another model"):
            loaded(other).cache.restore(0, snapshot)


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss", "lfm2", "qwen35", "bonsai2", "qwen35_mtp", "gemma4"]
)
def test_a_model_reads_every_listed_weight_and_keeps_its_listed_states(name):
    checkpoint, seen = tiny_model(name).checkpoint, set()
    config = checkpoint.config

    class Watched(dict):
        def __missing__(self, name):
            seen.add(name)
            return checkpoint.tensors[name].read(0, checkpoint.tensors[name].shape[0])

    cache = KVCache(8, states=config.states)
    decoder(EagerOps(config, Watched(), cache, chain([1]), hidden=given_hidden(config, 1, seed=0)), config)
    cache.commit(0, [0])
    assert seen == set(weight_shapes(config))
    assert len(cache.snapshot(0)) == len(config.states)


def test_only_a_draft_head_takes_hidden_states():
    hidden = np.ones((1, 32), np.float32)
    with pytest.raises(Error, match="only a draft head"):
        loaded("llama").step(chain([1]), hidden=hidden)
    head = loaded("qwen35_mtp")
    with pytest.raises(Error, match=r"hidden must be float32 \[1, 32\]"):
        head.step(chain([1]))
    first, second = (
        head.step(chain([1], each), hidden=sign * hidden).logits for each, sign in enumerate([1, -1])
    )
    assert (first != second).all()
