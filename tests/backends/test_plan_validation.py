"""A hand-made checkpoint or plan that breaks the spec is refused as it loads, alike on every backend."""

from dataclasses import replace

import numpy as np
import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec import Error
from tritspec.backends.checkpoint import Checkpoint, StoredTensor
from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl import domain, weight_domain
from tritspec.refimpl.decoder import DecoderConfig, weight_shapes
from tritspec.refimpl.kv import chain
from tritspec.refimpl.weights import LAYOUTS, Layout, LowBit, Plane, complex_layout

CONFIG = DecoderConfig(
    32, 32, 1, 4, 2, 8, 32, 16, norm_epsilon=1e-5, rope_frequencies=(1.0, 0.1, 0.01, 0.001)
)
SQUARE = np.ones((32, 32), np.float32)


def stored(weight, **changes):
    format = weight.layout if isinstance(weight, LowBit) else weight.dtype
    return replace(StoredTensor(weight.shape, format, lambda start, stop: weight[start:stop]), **changes)


def low_bit(layout=LAYOUTS["q4_0"], code=1, scale_type=np.float16):
    return LowBit(layout, (Plane(np.full((32, 32), code, np.int8), np.ones((32, 1), scale_type)),))


def plan(tensors=(), config=CONFIG, **room):
    rng = np.random.default_rng(0)
    sound = {
        name: stored(rng.standard_normal(shape, np.float32)) for name, shape in weight_shapes(CONFIG).items()
    }
    return ModelPlan(Checkpoint(config, sound | dict(tensors)), **{"context": 16} | room)


BROKEN = [
    (plan({"0.up": stored(low_bit(code=8))}), "weight 0.up: .* from -8 to 7, not 8"),
    (plan({"0.up": stored(low_bit(scale_type=np.float32))}), "weight 0.up: scales must be float16"),
    (plan({"0.up": stored(low_bit(Layout(4, 8, 48)))}), "weight 0.up: .* multiple of 32"),
    (plan({"0.up": stored(low_bit(Layout(4, 8, 32, inputs="float")))}), "weight 0.up: float inputs"),
    (plan({"0.up": stored(low_bit(), format=LAYOUTS["q8_0"])}), "weight 0.up has the format"),
    (plan({"0.up": stored(low_bit(), format=np.dtype(np.float32))}), "weight 0.up has the format"),
    (plan({"0.up": stored(SQUARE, format=LAYOUTS["q4_0"])}), "weight 0.up has the format"),
    (plan({"0.up": stored(SQUARE, format=np.dtype(np.float16))}), "weight 0.up has the format"),
    (plan({"0.up": stored(SQUARE.astype(np.float64))}), "weight 0.up: dense weights must be"),
    (plan({"0.up": stored(SQUARE[:, :8])}), r"weight 0.up has the shape \(32, 8\)"),
    (plan({"0.up": stored(SQUARE[:, :8], shape=(32, 32))}), r"came as \(32, 8\)"),
    (plan({"0.up": SQUARE}), "weight 0.up of the checkpoint must be a StoredTensor"),
    (plan({"embedding": stored(SQUARE[:4])}), "weight embedding has the shape"),
    (plan({"embedding": stored(SQUARE, format=complex_layout(32, 1))}), "cannot be complex"),
    (plan({"output_norm": stored(np.ones(16, np.float32))}), "weight output_norm has the shape"),
    (plan({"output_norm": stored(np.ones(32))}), "weight output_norm: .* float32"),
    (plan(config=replace(CONFIG, layers=2)), "weight 1.attention_norm of the checkpoint"),
    (plan(config=replace(CONFIG, vocabulary=10**6)), "weight embedding has the shape"),
    (plan(config=replace(CONFIG, layers=0)), "layers must be"),
    (plan(config=replace(CONFIG, kv_heads=3)), "multiple of its 3 kv_heads"),
    (plan(config=replace(CONFIG, rope_frequencies=(1.0,))), "one RoPE frequency for each pair"),
    (plan(config=replace(CONFIG, norm_epsilon=1e300)), "norm_epsilon must be"),
    (plan(config=replace(CONFIG, biases=("keys",))), "biases must be among"),
    (plan(config=replace(CONFIG, encoder=True)), "an encoder's config"),
    (plan(context=0), "context must be"),
    (plan(sequences=0), "sequences must be"),
    (plan(capacity=-64), "capacity must be"),
    (plan(taps=(1,)), "a tapped layer must be"),
]


@pytest.fixture(params=["llvm", "streamed", pytest.param("cuda", marks=needs_halves)])
def load(request, monkeypatch):
    if request.param == "streamed":
        return lambda plan: load_models(get_backend("llvm"), [plan], memory_budget="1G")[0]
    if request.param == "cuda":
        StandIn().install(monkeypatch)
    return lambda plan: load_models(get_backend(request.param), [plan])[0]


def load_reference(plan):
    return load_models(get_backend("numpy"), [plan])[0]


@pytest.mark.parametrize(("broken", "message"), BROKEN)
def test_a_backend_refuses_in_the_references_words(load, broken, message):
    with pytest.raises(Error, match=message) as expected:
        load_reference(broken)
    with pytest.raises(Error) as got:
        load(broken)
    assert str(got.value) == str(expected.value)


def test_a_sound_plan_with_a_head_bias_gives_the_references_logits(load):
    bias = np.arange(32, dtype=np.float32)
    tensors = {"0.up": stored(low_bit(code=-8)), "head_bias": stored(bias)}
    biased = plan(tensors, replace(CONFIG, biases=("head",)))
    expected = load_reference(plan(tensors)).step(chain([1, 2])).logits + bias
    np.testing.assert_array_equal(load_reference(biased).step(chain([1, 2])).logits, expected)
    np.testing.assert_array_equal(load(biased).step(chain([1, 2])).logits, expected)


def test_the_head_rounds_its_input_to_float32_first(load):
    hidden = np.random.default_rng(0).standard_normal((2, 32))
    expected = load_reference(plan()).head(hidden).logits
    np.testing.assert_array_equal(load(plan()).head(hidden).logits, expected, strict=True)


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_a_step_checks_no_weight_and_no_cached_key(monkeypatch, backend):
    [model] = load_models(get_backend(backend), [plan({"0.up": stored(low_bit())})])
    calls = []
    monkeypatch.setattr(weight_domain, "check_matrix", calls.append)
    monkeypatch.setattr(domain, "_check_view", lambda *arguments: calls.append(arguments))
    model.step(chain([1, 2]))
    assert calls == []
