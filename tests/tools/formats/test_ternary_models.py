from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from tiny_models import make_config, make_weights, write_folder, write_gguf
from tiny_ternary import (
    BITNET,
    TYPE_NUMBERS,
    edit_quantization,
    edit_weights,
    logits,
    write_bitnet,
    write_bonsai,
    write_ternary_gguf,
)

from tritspec import LLM, Error, SamplingParams
from tritspec.refimpl.weights import LAYOUTS, dequantize, ternary_layout
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.formats.model import open_model

UP = "model.layers.0.mlp.up_proj.weight"


def values(checkpoint, name):
    tensor = checkpoint.tensors[name]
    return dequantize(tensor.read(0, tensor.shape[0]))


def load(path, **options):
    return logits(open_model(path, **options).checkpoint)


@pytest.mark.parametrize("kind", TYPE_NUMBERS)
def test_gguf_types_decode_without_loss(tmp_path, kind):
    path, stored = write_ternary_gguf(tmp_path / "model.gguf", kind)
    for inputs in "int8", "float":
        checkpoint = open_model(path, inputs=inputs).checkpoint
        assert np.array_equal(values(checkpoint, "0.down"), stored["blk.0.ffn_down.weight"])
        pairs = stored["blk.0.attn_k.weight"].reshape(2, 32, 2, 256)  # Llama's files interleave them
        assert np.array_equal(values(checkpoint, "0.key"), pairs.swapaxes(1, 2).reshape(128, 256))


@pytest.mark.parametrize(("architecture", "squared_relu"), [("bitnet-b1.58", True), ("bitnet", False)])
def test_a_bitnet_gguf(tmp_path, architecture, squared_relu):
    def rename(writer):
        keys = writer.kv_data[0]
        keys["general.architecture"].value = architecture
        if squared_relu:  # its published file lacks the key
            del keys["tokenizer.ggml.pre"]
        writer.kv_data[0] = {key.replace("bitnet.", f"{architecture}."): value for key, value in keys.items()}

    path, stored = write_ternary_gguf(tmp_path / "model.gguf", "I2_S", rename, intermediate_size=96, **BITNET)
    checkpoint = open_model(path).checkpoint
    assert (checkpoint.config.sub_norms, checkpoint.config.squared_relu) == (True, squared_relu)
    assert np.array_equal(values(checkpoint, "0.query"), stored["blk.0.attn_q.weight"])
    assert np.array_equal(values(checkpoint, "0.down"), stored["blk.0.ffn_down.weight"])
    assert checkpoint.tensors["0.down"].format == ternary_layout(96, scale_type="float32")
    assert checkpoint.tensors["head"].format == LAYOUTS["q8_0"]


def test_the_bands_of_transformers(tmp_path):
    def edit(weights):
        weights[UP][:2, :2], weights[f"{UP}_scale"][0] = [[0xA1, 0x18], [0x90, 0x0A]], 4

    up = values(open_model(edit_weights(write_bitnet(tmp_path), edit)).checkpoint, "0.up")
    expected = [[0, -1], [-1, 1], [-1, 1], [-1, 1], [1, 0], [0, -1], [1, -1], [1, -1]]
    assert (4 * up.reshape(4, -1, 64)[:, :2, :2]).reshape(8, 2).tolist() == expected


def write_dense_ternary(path, dtype, group):
    def edit(weights):
        rng = np.random.default_rng(0)
        for name, weight in weights.items():
            if weight.ndim == 2:
                scales = rng.uniform(0.05, 0.1, weight.shape)[:, ::group].repeat(group, axis=1)
                weights[name] = (rng.integers(-1, 2, weight.shape) * scales[:, : weight.shape[1]]).astype(
                    dtype
                )

    return edit_weights(write_folder(path, "llama3", intermediate_size=300), edit)


@pytest.mark.parametrize(
    ("dtype", "group", "layout"),
    [
        (np.float16, 128, ternary_layout(128)),
        (ml_dtypes.bfloat16, 64, ternary_layout(64, scale_type="float32")),
        (np.float32, 512, ternary_layout(256, scale_type="float32")),
    ],
)
def test_dense_files_that_are_ternary_are_packed_without_loss(tmp_path, dtype, group, layout):
    folder = write_dense_ternary(tmp_path, dtype, group)
    packed, dense = (open_model(folder, quant).checkpoint for quant in (None, "none"))
    assert packed.tensors["1.down"].format == layout
    assert all(np.array_equal(values(packed, name), values(dense, name)) for name in dense.tensors)


def test_one_other_value_keeps_a_matrix_from_being_packed(tmp_path):
    folder = edit_weights(
        write_dense_ternary(tmp_path, np.float16, 64), lambda weights: weights[UP].put(-1, 0.01)
    )
    tensors = open_model(folder).checkpoint.tensors
    assert (tensors["0.up"].format, tensors["1.up"].format) == (LAYOUTS["q8_0"], ternary_layout(64))


def test_fairy2i_rounds_as_its_authors_do(tmp_path):
    master = make_weights(make_config(vocab_size=273))[UP].astype(np.float64)
    a, b, c, d = master[:48, :32], master[:48, 32:], master[48:, :32], master[48:, 32:]

    def two_stages(z):
        left = z
        for _ in range(2):
            phase = (1j ** np.floor(np.angle(left) / (np.pi / 2) + 0.5)).round()
            scales = np.abs(left.real[phase.real != 0]).mean(), np.abs(left.imag[phase.imag != 0]).mean()
            left = left - phase * np.where(phase.real != 0, *scales)
        return z - left

    u, w = two_stages((a + d + 1j * (c - b)) / 2), two_stages((a - d + 1j * (b + c)) / 2)
    checkpoint = open_model(write_folder(tmp_path, vocab_size=273), "fairy2i").checkpoint
    expected = np.block([[(u + w).real, (w - u).imag], [(u + w).imag, (u - w).real]])
    np.testing.assert_allclose(values(checkpoint, "0.up"), expected, atol=1e-6)
    assert checkpoint.tensors["head"].format == LAYOUTS["q8_0"]  # it has an odd number of rows


@pytest.mark.parametrize("inputs", ["int8", "float"])
@pytest.mark.parametrize("model", ["bitnet", "tied", "fairy2i"])
def test_a_whole_model_has_the_references_bits(tmp_path, model, inputs):
    if model == "bitnet":
        write_bitnet(tmp_path, {"use_rms_norm": True}, intermediate_size=64, **BITNET)
    elif model == "tied":
        write_dense_ternary(tmp_path, np.float32, 64)
    else:
        write_folder(tmp_path, intermediate_size=60)
    quant = "fairy2i" if model == "fairy2i" else None
    checkpoint = open_model(tmp_path, quant, inputs=inputs).checkpoint
    assert checkpoint.tensors["1.down"].format.inputs == inputs
    assert_same_bits(logits(checkpoint, "llvm", threads=2), logits(replace(checkpoint, fingerprint=None)))

    params = SamplingParams(max_tokens=3, ignore_eos=True)
    ours, reference = (
        LLM(tmp_path, quant, inputs, name, draft="none").generate("the", params) for name in ("llvm", "numpy")
    )
    assert ours.tokens == reference.tokens


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights[UP].put(9, 0b11_00), "up_proj.weight'.*code 3, which is no trit"),
        (lambda weights: weights[f"{UP}_scale"].put(0, np.nan), "up_proj.weight_scale' .* NaN"),
        (lambda weights: weights[f"{UP}_scale"].put(0, 0), "up_proj.weight_scale' .* not finite"),
        (lambda weights: weights.pop(f"{UP}_scale"), "lacks the tensor .*up_proj.weight_scale"),
        (lambda weights: weights.update({UP: weights[UP][1:]}), r"up_proj.weight' .* shape \(23, 64\)"),
        (
            lambda weights: weights.update({UP: np.full((96, 64), 0.5, "f4")}),
            "up_proj.* 0.5, which is no trit",
        ),
        (
            lambda weights: weights.update({"model.norm.weight": np.ones(64, "u1")}),
            "model.norm.weight' .* U8",
        ),
    ],
)
def test_bad_bitnet_tensors_are_refused_by_name(tmp_path, edit, message):
    with pytest.raises(Error, match=message):
        load(edit_weights(write_bitnet(tmp_path), edit))


@pytest.mark.parametrize(
    "change", [{"linear_class": "other"}, {"modules_to_not_convert": ["lm_head", "o_proj"]}]
)
def test_other_bitnet_settings_are_refused_by_name(tmp_path, change):
    with pytest.raises(Error, match=f"{next(iter(change))} = .* not supported"):
        open_model(edit_quantization(write_bitnet(tmp_path), **change))


@pytest.mark.parametrize(
    ("kind", "where", "inputs", "message"),
    [
        ("TQ2_0", 5, "int8", "ffn_up.weight'.*no trit"),
        ("I2_S", 5, "int8", "ffn_up.weight'.*no trit"),
        ("Q2_0", 5, "float", "0.up holds the code 2, which is no trit"),
        ("TQ1_0", 53, "int8", "ffn_up.weight' .* NaN"),
        ("I2_S", [-30, -29], "int8", "ffn_up.weight' .* not finite"),
    ],
)
def test_bad_gguf_tensors_are_refused_by_name(tmp_path, kind, where, inputs, message):
    def edit(writer):
        writer.tensors[0]["blk.0.ffn_up.weight"].tensor.put(where, 0xFF)

    with pytest.raises(Error, match=message):
        load(write_ternary_gguf(tmp_path / "model.gguf", kind, edit)[0], inputs=inputs)


@pytest.mark.parametrize(("kind", "layout"), [("Q1_0", "q1_0"), ("Q2_0", "q2_0"), ("PQ2_0", "q2_0_g128")])
def test_bonsai_keeps_its_yarn_and_its_packed_embedding(tmp_path, kind, layout):
    checkpoint = open_model(write_bonsai(tmp_path / "model.gguf", kind)).checkpoint
    assert checkpoint.config.attention_factor == pytest.approx(1.138629)
    assert checkpoint.config.rope_frequencies[-1] == pytest.approx(1e6 ** (-15 / 16) / 4)
    assert checkpoint.tensors["embedding"].format == LAYOUTS[layout]
    assert np.isfinite(logits(checkpoint)).all()


def test_a_transform_that_we_lack_is_refused(tmp_path):
    path, _ = write_ternary_gguf(
        tmp_path / "x.gguf", "Q2_0", lambda writer: writer.add_uint32("prism.hadamard.size", 512)
    )
    with pytest.raises(Error, match=r"prism\.hadamard\.size = 512 is not supported"):
        open_model(path)


@pytest.mark.parametrize(
    ("inputs", "message"), [("float", "this model has none"), ("int4", "unknown inputs")]
)
def test_inputs_that_do_not_apply_are_refused(tmp_path, inputs, message):
    with pytest.raises(Error, match=message):
        LLM(write_folder(tmp_path), inputs=inputs)


def test_two_bit_codes_with_offsets_are_not_taken_for_trits(tmp_path):
    with pytest.raises(Error, match="this model has none"):
        LLM(write_gguf(tmp_path / "m.gguf", kind="Q2_K"), inputs="float")
