from pathlib import Path

import numpy as np
import pytest
from tiny_models import FAMILIES, LLAMA3_SCALING, make_config, write_gguf

from tritspec import Error
from tritspec.refimpl.decoder import DecoderConfig
from tritspec.tools.formats.families import config_from_gguf, config_from_json
from tritspec.tools.formats.model import open_model


def parse(family="llama", **overrides):
    return config_from_json(Path("config.json"), make_config(family, **overrides))


def test_a_llama_config():
    assert parse(head_dim=4, rope_theta=16, mlp_bias=True) == DecoderConfig(
        vocabulary=272,
        width=64,
        layers=2,
        heads=4,
        kv_heads=2,
        head_dim=4,
        mlp_width=96,
        context=256,
        norm_epsilon=1e-5,
        rope_frequencies=(1, 0.25),
        biases=("gate", "up", "down"),
    )


def test_defaults_and_what_each_family_adds():
    assert parse(num_key_value_heads=None).kv_heads == 4
    assert (parse().head_dim, parse("qwen3", head_dim=None).head_dim) == (16, 128)
    assert parse("qwen2").biases == ("query", "key", "value")
    assert parse("qwen3", attention_bias=True).biases == ("query", "key", "value", "output")
    assert [parse(family).head_norms for family in FAMILIES] == [False, False, False, True]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "bitnet", "roberta"])
def test_absent_keys_take_the_defaults_of_transformers(family):
    transformers = pytest.importorskip("transformers", reason="transformers gives the defaults")
    spelt_out = transformers.AutoConfig.for_model(family).to_dict()
    path = Path("config.json")
    assert config_from_json(path, {"model_type": family}) == config_from_json(path, spelt_out)


def test_null_keys_take_the_familys_defaults():
    nulls = {"rms_norm_eps": None, "rope_theta": None, "hidden_act": None, "vocab_size": None}
    spelt_out = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "hidden_act": "relu2", "vocab_size": 128256}
    assert parse(model_type="bitnet", **nulls) == parse(model_type="bitnet", **spelt_out)


@pytest.mark.parametrize(
    "idle",
    [
        {"max_position_embeddings": 256.0},
        {"is_causal": True, "num_local_experts": 1, "quantization_config": None, "rope_scaling": {}},
        {"rope_parameters": {"rope_theta": None, "rope_type": None}},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "default"}},
        {"auto_map": {"AutoModelForCausalLM": "base/repo--modeling_qwen2.Qwen2ForCausalLM"}},
        {"auto_map": {"AutoModelForSequenceClassification": "reward.Head"}},
    ],
)
def test_what_other_tools_leave_in_a_config_changes_nothing(idle):
    assert parse("qwen2", **idle) == parse("qwen2")


@pytest.mark.parametrize(
    ("family", "stem", "model"),
    [("bitnet", "BitNet", "ForCausalLM"), ("Dream", "Dream", "Model"), ("llada", "LLaDA", "ModelLM")],
)
def test_a_publishers_auto_map_is_accepted(family, stem, model):
    sizes = {"d_model": 64, "n_layers": 2, "n_heads": 4, "mlp_hidden_size": 96, "max_sequence_length": 256}
    auto_map = {
        "AutoConfig": f"configuration_{family.lower()}.{stem}Config",
        "AutoModel": f"modeling_{family.lower()}.{stem}{model}",
    }
    assert parse(model_type=family, auto_map=auto_map, **sizes) == parse(model_type=family, **sizes)


def gguf_config(family, vocabulary=272, **keys):
    sizes = {"embedding_length": 64, "block_count": 2, "feed_forward_length": 96, "context_length": 256}
    sizes |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"{family}.{key}": value for key, value in sizes.items()} | {"general.architecture": family}
    return config_from_gguf(Path("m.gguf"), metadata | keys, vocabulary)


def test_gguf_may_repeat_a_size_for_each_layer():
    lists = {"llama.attention.head_count": [4, 4], "llama.feed_forward_length": [96, 96]}
    assert gguf_config("llama", **lists) == gguf_config("llama")


@pytest.mark.parametrize(
    ("family", "vocabulary", "keys", "squared_relu"),
    [
        ("bitnet-b1.58", 128256, {"tokenizer.ggml.model": "gpt2"}, True),
        ("bitnet-25", 128256, {"tokenizer.ggml.model": "gpt2"}, True),
        ("bitnet", 128256, {"tokenizer.ggml.model": "gpt2"}, True),
        ("bitnet-b1.58", 32002, {"tokenizer.ggml.model": "llama"}, False),
        ("bitnet", 32002, {"tokenizer.ggml.model": "llama"}, False),
        ("bitnet-b1.58", 128256, {"bitnet-b1.58.hidden_activation": "silu"}, False),
        ("bitnet", 32002, {"bitnet.hidden_activation": "relu2"}, True),
    ],
)
def test_each_bitnet_release_has_its_own_activation(family, vocabulary, keys, squared_relu):
    assert gguf_config(family, vocabulary, **keys).squared_relu == squared_relu


def test_rope_settings_in_every_spelling():
    linear = parse(head_dim=4, rope_theta=16, rope_scaling={"type": "linear", "factor": 2})
    assert linear.rope_frequencies == (0.5, 0.125)
    version_4, parameters = parse("llama3", rope_theta=5e5), LLAMA3_SCALING | {"rope_theta": 5e5}
    assert version_4.rope_frequencies[-1] == parse(rope_theta=5e5).rope_frequencies[-1] / 8
    for version_5 in (parameters, {"full_attention": parameters}):
        assert parse("llama3", rope_theta=None, rope_scaling=None, rope_parameters=version_5) == version_4


@pytest.mark.parametrize(
    "idle",
    [
        {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention"] * 2},
        {"use_sliding_window": True, "sliding_window": 256, "max_window_layers": 0},
    ],
)
def test_a_window_that_never_acts_is_accepted(idle):
    assert parse("qwen2", **idle) == parse("qwen2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "falcon"}, "model_type = 'falcon' is not supported; use one of .*llama, .*qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = .*awq"),
        ({"num_local_experts": 8}, "num_local_experts = 8"),
        ({"rope_scaling": {"type": "yarn"}, "rope_theta": 1}, "rope_theta is 1.0, and must be above 1"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "must be a list of 8 numbers"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type = 'dynamic' .* 'yarn' or 'longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor = 0.75"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window = 8"),
        ({"use_sliding_window": True, "sliding_window": -8, "max_window_layers": 1}, "sliding_window is -8"),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"]}, "one for each layer"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear', and must be an object"),
        ({"rope_scaling": LLAMA3_SCALING | {"factor": None}}, "factor is missing"),
        ({"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1}}, "above low_freq_factor"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rms_norm_eps": 0}, "rms_norm_eps is 0"),
        ({"head_dim": 15}, "head_dim is 15, and must be even"),
        ({"num_key_value_heads": 3}, "a divisor of 4 heads"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"hidden_size": 64.5}, "hidden_size is 64.5"),
        ({"is_causal": False}, "is_causal = False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        (
            {"auto_map": {"AutoModelForCausalLM": "modeling_mine.Qwen2ForCausalLM"}},
            "auto_map = 'modeling_mine",
        ),
        ({"auto_map": {"AutoModel": "modeling_qwen2.Qwen2BidirectionalModel"}}, "auto_map = "),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config = "),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types = "),
        ({"num_hidden_layers": 10**9}, "from 1 to 512"),
    ],
)
def test_json_that_is_refused(overrides, message):
    with pytest.raises(Error, match=message):
        parse("qwen2", **overrides)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [(family, {}) for family in FAMILIES]
    + [("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4}, "attention_bias": True})],
)
def test_gguf_gives_the_same_config(tmp_path, family, overrides):
    found = vars(open_model(write_gguf(tmp_path / "m.gguf", family, **overrides)).checkpoint.config).copy()
    expected = vars(parse(family, **overrides)).copy()
    for rounded in ("norm_epsilon", "rope_frequencies"):  # GGUF holds them as float32
        np.testing.assert_allclose(found.pop(rounded), expected.pop(rounded), rtol=1e-7)
    assert found == expected


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("string", "general.architecture", "falcon"),
        ("string", "llama.rope.scaling.type", "dynamic"),
        ("float32", "llama.attention.temperature_scale", 0.5),
        ("uint32", "llama.expert_count", 8),
        ("uint32", "llama.rope.dimension_count", 8),
        ("uint32", "llama.attention.value_length", 8),
        ("uint32", "llama.attention.sliding_window", 8),
        ("bool", "llama.attention.causal", False),
        ("string", "llama.hidden_activation", "gelu"),
        ("float32", "llama.attention.scale", 0.5),
        ("float32", "llama.final_logit_softcapping", 30.0),
        ("array", "llama.attention.head_count_kv", [2, 1]),
    ],
)
def test_gguf_keys_that_are_refused(tmp_path, kind, key, value):
    path = write_gguf(tmp_path / "m.gguf", edit=lambda writer: getattr(writer, f"add_{kind}")(key, value))
    with pytest.raises(Error, match=key) as caught:
        open_model(path)
    assert repr(value) in str(caught.value)
