from pathlib import Path

import numpy as np
import pytest
from tiny_models import FAMILIES, LLAMA3_SCALING, make_config, write_gguf

from tritspec import Error
from tritspec.refimpl.decoder import DecoderConfig
from tritspec.tools.formats.config import config_from_json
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
        ({"model_type": "gemma3"}, "model_type = 'gemma3' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config = .*awq"),
        ({"num_local_experts": 8}, "num_local_experts = 8"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type = 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor = 0.75"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_window = 8"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear', and must be an object"),
        ({"rope_scaling": LLAMA3_SCALING | {"factor": None}}, "factor is missing"),
        ({"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1}}, "above low_freq_factor"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rms_norm_eps": 0}, "rms_norm_eps is 0"),
        ({"head_dim": 15}, "head_dim is 15, and must be even"),
        ({"num_key_value_heads": 3}, "a divisor of 4 heads"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"vocab_size": None}, "vocab_size is missing"),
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
        ("string", "general.architecture", "gemma3"),
        ("string", "llama.rope.scaling.type", "yarn"),
        ("uint32", "llama.expert_count", 8),
        ("uint32", "llama.rope.dimension_count", 8),
        ("uint32", "llama.attention.value_length", 8),
        ("uint32", "llama.attention.sliding_window", 8),
        ("bool", "llama.attention.causal", False),
        ("array", "llama.attention.head_count_kv", [2, 1]),
    ],
)
def test_gguf_keys_that_are_refused(tmp_path, kind, key, value):
    path = write_gguf(tmp_path / "m.gguf", edit=lambda writer: getattr(writer, f"add_{kind}")(key, value))
    with pytest.raises(Error, match=key) as caught:
        open_model(path)
    assert repr(value) in str(caught.value)
