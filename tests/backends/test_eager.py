from types import SimpleNamespace

import numpy as np
import pytest
from tiny_models import TOKENS, write_folder, write_gguf

from tritspec import Error
from tritspec.backends import eager
from tritspec.backends.contract import MAX_ROWS, Backend, ModelPlan
from tritspec.backends.registry import load_models
from tritspec.refimpl.kv import Row, chain
from tritspec.refimpl.operations import REFERENCE
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.formats.model import open_model

NUMPY = Backend("numpy")
ROWS = chain([5, 60, 200, 7], logits=2)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_model(write_folder(tmp_path_factory.mktemp("model"))).checkpoint


def load(checkpoint, backend=NUMPY, **plan):
    return load_models(backend, [ModelPlan(checkpoint, context=8, **plan)])[0]


@pytest.mark.parametrize("tied", [False, True])
def test_linear_gets_prepared_matrices_and_embed_gets_the_stored_table(tmp_path, tied):
    checkpoint = open_model(write_folder(tmp_path, "qwen2", tie_word_embeddings=tied)).checkpoint
    shapes = []

    def prepare(matrix):
        shapes.append(matrix.shape)
        return SimpleNamespace(inner=matrix)

    def linear(x, prepared):
        return REFERENCE["linear"](x, prepared.inner)

    model = load(checkpoint, Backend("boxed", {"linear": linear}, prepare))
    assert_same_bits(model.step(ROWS).logits, load(checkpoint).step(ROWS).logits)
    assert (len(shapes), shapes.count((len(TOKENS), 64))) == (2 * 7 + 1, 1)


@pytest.mark.parametrize("kind", ["F16", "Q4_1", "Q4_K"])
def test_weights_read_in_pieces_are_the_same_weights(tmp_path, monkeypatch, kind):
    checkpoint = open_model(write_gguf(tmp_path / "model.gguf", kind=kind, num_hidden_layers=1)).checkpoint
    whole = load(checkpoint).step(ROWS).logits
    monkeypatch.setattr(eager, "ROWS_AT_ONCE", 128)
    assert_same_bits(load(checkpoint).step(ROWS).logits, whole)


def test_loading_reports_each_tensor(checkpoint):
    calls = []
    load_models(NUMPY, [ModelPlan(checkpoint, 8)], progress=lambda *call: calls.append(call))
    assert calls == [("Loading weights", done, 21) for done in range(1, 22)]


def test_a_step_returns_wanted_logits_their_top_and_every_rows_taps(checkpoint):
    model = load(checkpoint, taps=(1, 0))
    logits, top, (last, first) = model.step(ROWS)
    assert (logits.shape, last.shape, first.shape) == ((2, len(TOKENS)), (4, 64), (4, 64))
    assert top.tolist() == np.argsort(-logits)[:, :8].tolist()
    assert_same_bits(model.head(last[2:]).logits, logits)
    assert (model.head(first[2:]).logits != logits).any()
    assert (model.cache.length(0), model.cache.used(0)) == (0, 4)


def test_a_step_may_want_no_logits(checkpoint):
    logits, top, hidden = load(checkpoint).step(chain([1, 2], logits=0))
    assert (logits.shape, top.shape, hidden) == ((0, len(TOKENS)), (0, 8), ())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "1 to 128 rows, not 0"),
        ([Row(0)] * (MAX_ROWS + 1), "1 to 128 rows, not 129"),
        ([Row(-1)], "token id -1 is outside"),
        ([Row(len(TOKENS))], f"token id {len(TOKENS)} is outside the vocabulary of {len(TOKENS)}"),
        ([Row(0, sequence=1)], "sequence 1 is not one of the model's 1"),
    ],
)
def test_a_malformed_step_leaves_the_cache_alone(checkpoint, rows, message):
    model = load(checkpoint)
    model.step([Row(1)])
    with pytest.raises(Error, match=message):
        model.step(rows)
    assert model.cache.used(0) == 1


@pytest.mark.parametrize("shape", [(64,), (0, 64), (1, 63), (MAX_ROWS + 1, 64)])
def test_the_head_refuses_a_wrong_shape(checkpoint, shape):
    with pytest.raises(Error, match="the head takes 1 to 128 rows of 64"):
        load(checkpoint).head(np.zeros(shape, np.float32))


def test_a_full_context_rolls_back_only_the_steps_sequences(checkpoint):
    model = load(checkpoint, sequences=2)
    model.step([Row(1, sequence=0), Row(1, sequence=1)])
    with pytest.raises(Error, match="the context of 8 tokens is full"):
        model.step([Row(1)] * 8)
    assert (model.cache.used(0), model.cache.used(1)) == (0, 1)


def test_an_interrupted_step_leaves_no_trace(checkpoint):
    interruptions = [KeyboardInterrupt()]

    def silu_gate(gate, up):
        if interruptions:
            raise interruptions.pop()
        return REFERENCE["silu_gate"](gate, up)

    model = load(checkpoint, Backend("interrupted", {"silu_gate": silu_gate}))
    with pytest.raises(KeyboardInterrupt):
        model.step(chain([9, 9]))
    assert_same_bits(model.step(ROWS).logits, load(checkpoint).step(ROWS).logits)
