"""The hybrids, the mixtures of experts and Gemma 4 open alike from every layout, or are refused by name."""

from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tiny_families
from tiny_architectures import (
    EXPERT_WIDTH,
    EXPERTS,
    FULL,
    PROMPT,
    SLIDING,
    WIDTH,
    reference_logits,
    text_config,
    write_folder,
)
from tiny_converter import ARCHITECTURES, write_gguf
from tiny_families import worst_error

from tritspec import Error
from tritspec.refimpl.decoder import weight_shapes
from tritspec.refimpl.weights import LAYOUTS, dequantize
from tritspec.tools.formats.containers.gguf import read_gguf
from tritspec.tools.formats.families import config_from_gguf, config_from_json
from tritspec.tools.formats.model import open_model
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_gguf
from tritspec.tools.quantize.model import open_source

SHORT = PROMPT[:12]  # and still longer than a window


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda name: write_folder(tmp_path_factory.mktemp(name), name))


def values(tensor):
    return dequantize(tensor.read(0, tensor.shape[0]))


def assert_same_weights(ours, expected):
    assert ours.tensors.keys() == expected.tensors.keys()
    for name, tensor in ours.tensors.items():
        assert np.array_equal(values(tensor), values(expected.tensors[name])), name


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_gguf_file_has_the_folders_logits(folder, name, tmp_path):
    paths = write_gguf(tmp_path / "model.gguf", name), folder(name)
    assert (
        worst_error(*(reference_logits(open_model(path, "none").checkpoint, SHORT) for path in paths)) < 0.001
    )


@pytest.mark.parametrize("layout", ["fused", "ollama"])
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "bonsai2"])
def test_every_layout_of_a_gguf_file_is_the_same_model(name, layout, tmp_path):
    ours, usual = (
        open_model(write_gguf(tmp_path / f"{each}.gguf", name, each)).checkpoint for each in (layout, "apart")
    )
    assert ours.config == usual.config
    assert_same_weights(ours, usual)


@pytest.mark.parametrize(
    ("name", "stated", "meant"),
    [
        ("gpt-oss", {"pre": "default"}, {"pre": "gpt-4o"}),
        ("lfm2", {"pre": "default"}, {"pre": "lfm2"}),
        ("gemma4", {"model": "llama"}, {"model": "gemma4"}),
    ],
)
def test_ollamas_tokenizers_are_read_as_they_were_meant(name, stated, meant, tmp_path):
    metadata, _ = read_gguf(write_gguf(tmp_path / "model.gguf", name, "ollama"))
    metadata["tokenizer.ggml.unknown_token_id"] = 1
    metadata["tokenizer.ggml.tokens"][-1] = "(a"
    metadata["tokenizer.ggml.merges"][-1] = "( a"

    def encode(keys, architecture=metadata["general.architecture"]):
        changed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return tokenizer_from_gguf(metadata | changed | {"general.architecture": architecture}).encode("f(a)")

    assert encode(stated) == encode(meant) != encode(stated, "llama")


def test_mxfp4_experts_stay_packed_and_hold_the_dense_values(folder):
    packed, dense = (open_model(folder(name), "none").checkpoint for name in ("gpt-oss", "gpt-oss-dense"))
    assert packed.tensors["0.expert_up"].format == LAYOUTS["mxfp4"]
    assert_same_weights(packed, dense)


@pytest.mark.parametrize("name", ["qwen35-moe", "qwen3-moe", "gpt-oss", "gpt-oss-dense", "lfm2", "bonsai2"])
def test_any_range_of_rows_can_be_read(folder, name, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", name) if name == "bonsai2" else folder(name)
    for weight, tensor in open_model(path, "none").checkpoint.tensors.items():
        rows = tensor.shape[0]
        pieces = [
            dequantize(tensor.read(start, min(start + 45, rows))) for start in reversed(range(0, rows, 45))
        ]
        assert np.array_equal(np.concatenate(pieces[::-1]), values(tensor)), weight


@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_routers_and_deltanets_small_matrices_are_never_quantised(folder, quant):
    tensors = open_model(folder("qwen35-moe"), quant).checkpoint.tensors
    dense = {
        name.rpartition(".")[2]
        for name, each in tensors.items()
        if len(each.shape) == 2 and each.format == np.float32
    }
    assert dense == {"router", "shared_router", "step", "rate"}
    assert tensors["0.expert_gate"].format == LAYOUTS[quant or "q8_0"]


def test_float8_experts_count_as_dense(folder, tmp_path):
    def to_float8(weights):
        weights.update(tiny_families.to_float8(weights, block=(16, 32)))

    section = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    narrow = write_folder(tmp_path, "qwen3-moe", edit=to_float8, quantization_config=section)
    ours, exact = (
        values(open_model(path, "none").checkpoint.tensors["1.expert_down"])
        for path in (narrow, folder("qwen3-moe"))
    )
    assert 0 < worst_error(ours, exact) < 0.06


def test_qwen3_moe_may_have_dense_layers():
    config = text_config("qwen3-moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert config_from_json(Path("config.json"), config).dense_layers == (0, 2, 3, 4)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen35", {"attention_bias": True}, "attention_bias = True"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("qwen35", {"layer_types": ["mamba", FULL, FULL]}, "layer_types = 'mamba'"),
        ("qwen35", {"layer_types": [FULL]}, "layer_types is .* a list of 3"),
        ("qwen35", {"layer_types": ["linear_attention"] * 3}, "config.json describes .* attention_layers"),
        ("qwen35", {"linear_num_value_heads": 5}, "config.json describes .* delta_heads"),
        ("qwen35", {"num_experts": 4}, "num_experts = 4"),
        ("qwen35", {"quantization_config": {"quant_method": "bitnet"}}, "quantization_config = .* is fp8"),
        ("qwen35-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ("qwen35-moe", {"moe_intermediate_size": 40}, "moe_intermediate_size is 40"),
        ("qwen3-moe", {"norm_topk_prob": None}, "norm_topk_prob = False"),
        ("qwen3-moe", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("qwen3-moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config = "),
        ("lfm2", {"conv_bias": True}, "conv_bias = True"),
        ("lfm2", {"layer_types": ["conv", SLIDING, FULL]}, "layer_types = 'sliding_attention'"),
        ("lfm2-moe", {"use_expert_bias": False}, "use_expert_bias = False"),
        ("lfm2-moe", {"num_dense_layers": 4}, "num_dense_layers is 4"),
        ("gpt-oss", {"attention_bias": False}, "attention_bias = False"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config = "),
        ("gemma4", {"per_layer_config": {n: {"sliding_window": 2} for n in "13"}}, "per_layer_config = "),
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 1 shares keys and values"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4"),
        ("gemma4-unified", {"enable_moe_block": True}, "enable_moe_block = True"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, overrides, message):
    with pytest.raises(Error, match=message):
        config_from_json(Path("config.json"), text_config(name, **overrides))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen35", "expert_count", 4),
        ("qwen35", "ssm.inner_size", 97),
        ("qwen35", "nextn_predict_layers", 4),
        ("qwen3-moe", "expert_gating_func", 2),
        ("qwen3-moe", "expert_weights_scale", 2.5),
        ("lfm2", "attention.sliding_window", 8),
        ("lfm2", "attention.head_count_kv", [0, 2]),
        ("gpt-oss", "rope.freq_base_swa", 50.0),
        ("gemma4", "rope.dimension_count_swa", 8),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2]),
    ],
)
def test_so_is_such_a_gguf_key(name, key, value, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", name, edit=lambda keys, _: keys.update({f".{key}": value}))
    with pytest.raises(Error, match=rf"{ARCHITECTURES[name]}\.{key} (=|is) "):
        open_model(path)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_value_of_any_key_gets_past_the_checks(name, tmp_path):
    """Each is either refused, or gives a config whose weights can be listed."""
    metadata, _ = read_gguf(write_gguf(tmp_path / "model.gguf", name))
    readers = (config_from_json, text_config(name)), (partial(config_from_gguf, embedding_rows=8), metadata)
    outcomes = set()
    for read, keys in readers:
        for key, junk in product(keys, (None, 0, -1, 1.5, "x", [], [0], [[]], {"0": 1})):
            try:
                weight_shapes(read(Path("file"), keys | {key: junk}))
                outcomes.add("read")
            except Error:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


EXPERT = "model.layers.1.mlp.experts.4.up_proj.weight"
ZEROS = np.zeros((EXPERT_WIDTH, WIDTH), np.float32)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("qwen3-moe", lambda weights: weights.pop(EXPERT), f"lacks the tensor '{EXPERT}'"),
        (
            "qwen3-moe",
            lambda weights: weights.update({EXPERT: ZEROS[1:]}),
            rf"{EXPERT}.* has shape \(31, 64\)",
        ),
        ("qwen3-moe", lambda weights: weights.update({EXPERT: np.float16(ZEROS)}), f"{EXPERT}.* is F16"),
        (
            "qwen3-moe",
            lambda weights: weights.update({EXPERT.replace("4", "6"): ZEROS}),
            "experts.6.* has no place",
        ),
        (
            "gemma4-moe",
            lambda weights: weights.update({"model.layers.0.experts.down_proj": np.stack([ZEROS] * EXPERTS)}),
            r"down_proj.* has shape \(6, 32, 64\), not the configuration's \(6, 64, 32\)",
        ),
        (
            "gpt-oss",
            lambda weights: weights.pop("model.layers.0.mlp.experts.down_proj_scales"),
            "lacks the tensor .*down_proj_scales",
        ),
    ],
)
def test_a_missing_or_misshapen_expert_is_named(name, edit, message, tmp_path):
    with pytest.raises(Error, match=message):
        open_model(write_folder(tmp_path, name, edit=edit))


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("qwen3-moe", "blk.1.ffn_up_exps.weight", np.stack([ZEROS] * 5), r"has shape \(5, 32, 64\)"),
        ("qwen3-moe", "blk.0.attn_q.bias", np.ones(128, np.float32), "has no place"),
        ("qwen35", "blk.1.attn_q.scale", np.ones(1, np.float32), "has no place"),
        ("gpt-oss", "blk.0.attn_q.bias", None, "use a whole model"),
        ("gemma4", "rope_freqs.weight", None, "use a whole model"),
    ],
)
def test_so_is_such_a_tensor_of_a_gguf_file(name, tensor, value, message, tmp_path):
    def edit(_, tensors):
        tensors.pop(tensor) if value is None else tensors.update({tensor: value})

    with pytest.raises(Error, match=f"'{tensor}'.* {message}"):
        open_model(write_gguf(tmp_path / "model.gguf", name, edit=edit))


def test_trit_planes_and_fairy2i_are_refused_by_the_familys_name(folder, tmp_path):
    with pytest.raises(Error, match="a qwen3_5 model, which `tritspec quantize` cannot"):
        open_source(str(folder("qwen35")), "ternary3")
    for path in folder("lfm2"), write_gguf(tmp_path / "model.gguf", "lfm2"):
        with pytest.raises(Error, match="a lfm2 model, which fairy2i cannot"):
            open_model(path, "fairy2i")
