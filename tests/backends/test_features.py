"""A backend is never given what it has not declared in `supports`."""

from dataclasses import replace

import pytest
import released_backends
from tiny_models import write_gguf

from tritspec import Error
from tritspec.backends.contract import Backend, ModelPlan
from tritspec.backends.features import model_features
from tritspec.backends.registry import load_models
from tritspec.refimpl.attention import attention
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.rope import rope
from tritspec.tools.conform.models import check_model, tiny_model
from tritspec.tools.conform.suite import matching, run_check
from tritspec.tools.formats.model import open_model

NEEDS = {
    "llama": "",
    "roberta": "",
    "gpt2": "gpt2",
    "gemma3": "attention_scale, embedding_scale, gemma3, windows",
    "granite": "attention_scale, embedding_scale, logit_divisor, nope_layers, residual_scale",
    "ministral": "attention_factor, query_growth, windows",
    "phi3": "attention_factor, unrotated",
}


@pytest.mark.parametrize("name", NEEDS)
def test_a_loader_is_refused_a_model_with_a_feature_that_it_lacks(name):
    tiny = tiny_model(name)
    backend = released_backends.with_a_loader()
    if NEEDS[name]:
        with pytest.raises(Error, match=f"loader does not support {NEEDS[name]}, which"):
            load_models(backend, [tiny.plan])
    declared = replace(backend, supports=model_features(tiny.checkpoint.config))
    assert load_models(declared, [tiny.plan])
    check_model(declared, tiny)


@pytest.mark.parametrize(
    ("supports", "given"),
    [
        ((), [set()]),
        ({"attention.window"}, [set(), {"window"}]),
        ({"attention.scale", "rope.unrotated"}, [set(), {"scale"}, {"unrotated"}]),
    ],
)
def test_the_reference_takes_the_calls_with_a_keyword_that_a_kernel_lacks(supports, given):
    seen = set()

    def watched(kernel):
        return lambda *arguments, **options: seen.add(frozenset(options)) or kernel(*arguments, **options)

    backend = Backend("some", {"attention": watched(attention), "rope": watched(rope)}, supports=supports)
    for name in "gemma3", "ministral", "phi3":
        check_model(backend, tiny_model(name))
    assert seen == set(map(frozenset, given))


def test_the_kit_holds_a_kernel_to_the_keywords_that_it_declares():
    backend = Backend("forgetful", {"attention": lambda *arguments, window=0: attention(*arguments)})
    [check] = matching("contract/attention-window")
    assert run_check(backend, check).status == "unsupported"
    with pytest.raises(AssertionError, match="ATTN-2"):
        run_check(replace(backend, supports={"attention.window"}), check, shrink=False)


@pytest.mark.parametrize("make", [released_backends.with_kernels, released_backends.with_a_loader])
def test_a_q8_cache_is_given_only_to_a_backend_that_declares_it(make):
    plan = tiny_model("llama_kv_q8").plan
    with pytest.raises(Error, match="does not support a q8 KV cache"):
        load_models(make(), [plan])
    with pytest.raises(Error, match="kv must be f16 or q8, not 'q4'"):
        load_models(make(), [replace(plan, kv="q4")])


@pytest.mark.parametrize(("kind", "feature"), [("Q2_K", "q2_k"), ("Q3_K", "q3_k"), ("MXFP4", "table")])
@pytest.mark.parametrize("make", [released_backends.with_kernels, released_backends.with_a_loader])
def test_a_layout_is_given_only_to_a_backend_that_declares_it(tmp_path, make, kind, feature):
    backend = make()
    plans = [ModelPlan(open_model(write_gguf(tmp_path / "m.gguf", kind=kind)).checkpoint, context=8)]
    with pytest.raises(Error, match=f"does not support {feature}, which"):
        load_models(backend, plans)
    assert load_models(replace(backend, supports={feature}), plans)
    assert load_models(Backend("no products", {"add": released_backends.add}), plans)
    assert {run_check(backend, check).status for check in matching(f"*-{kind.lower()}")} == {"unsupported"}


def test_one_name_is_not_a_set_of_names():
    with pytest.raises(Error, match="not as one string"):
        Backend("careless", supports="windows")


class FirstOps:
    """A backend's own `Ops`, with only the methods and the parameters of release 0.1.0."""

    def __init__(self, ops):
        self.rope = lambda x: ops.rope(x)
        self.attention = lambda layer, query, key, value: ops.attention(layer, query, key, value)
        for name in "embed", "embed_positions", "rms_norm", "layer_norm", "linear", "add", "add_bias":
            setattr(self, name, getattr(ops, name))
        for name in "silu_gate", "relu2_gate", "gelu", "hadamard", "select":
            setattr(self, name, getattr(ops, name))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "bitnet", "complex", "llada", "roberta"])
def test_a_model_with_no_feature_makes_only_the_first_releases_calls(name, monkeypatch):
    monkeypatch.setattr(released_backends, "EagerOps", lambda *arguments: FirstOps(EagerOps(*arguments)))
    check_model(released_backends.with_a_loader(), tiny_model(name))
