"""A matrix that a format's float16 scales cannot hold stays dense, and no other does."""

import numpy as np
import pytest
from tiny_models import write_folder, write_gguf
from tiny_ternary import edit_weights, logits

from tritspec.refimpl.weights import LAYOUTS
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.formats.model import open_model

UP = "model.layers.0.mlp.up_proj.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"


def with_scaled(path, part, factor, **overrides):
    """Write a model in which one part of one matrix is multiplied by `factor`."""

    def scale(weights):
        values = weights[UP].astype(np.float64)
        values[part] *= factor
        weights[UP] = values.astype(weights[UP].dtype)

    edit_weights(write_folder(path, **overrides), scale)
    return path


def dense_matrices(path, quant=None):
    tensors = open_model(path, quant).checkpoint.tensors
    return [name for name, t in tensors.items() if len(t.shape) == 2 and isinstance(t.format, np.dtype)]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
def test_a_matrix_near_1e_7_stays_dense(tmp_path, dtype, quant):
    assert dense_matrices(with_scaled(tmp_path, np.s_[:], 1e-6, torch_dtype=dtype), quant) == ["0.up"]


@pytest.mark.parametrize(
    ("part", "factor", "stays_dense"),
    [
        (np.s_[:], 1e-2, False),
        (np.s_[:], 1e-4, True),
        (np.s_[:], 1e-38, True),
        (np.s_[1:], 1e-6, True),  # one ordinary row does not hide the others
        (np.s_[:, :32], 1e-6, True),
        (np.s_[:19], 1e-20, False),  # dead neurons, up to a fifth of the 96
        (np.s_[:20], 1e-20, True),
        (np.s_[:80], 0, False),
        (np.s_[:], 1e6, False),
        (np.s_[95, 63], 1e12, True),
    ],
)
def test_which_matrices_q8_0_can_hold(tmp_path, part, factor, stays_dense):
    assert dense_matrices(with_scaled(tmp_path, part, factor)) == ["0.up"] * stays_dense


def test_each_format_has_its_own_range(tmp_path):
    small = with_scaled(tmp_path / "small", np.s_[:], 1e-4)
    large = with_scaled(tmp_path / "large", np.s_[:], 1e7)
    assert [dense_matrices(small, quant) for quant in ("q8_0", "q4_0")] == [["0.up"], []]
    assert [dense_matrices(large, quant) for quant in ("q8_0", "q4_0")] == [[], ["0.up"]]


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**30])
def test_moving_a_factor_between_two_matrices_leaves_the_logits_close(tmp_path, factor):
    def move(weights):
        weights[UP] = weights[UP] * np.float32(factor)
        weights[DOWN] = weights[DOWN] / np.float32(factor)

    path = write_folder(tmp_path)
    exact = logits(open_model(path, "none").checkpoint)
    edit_weights(path, move)
    moved = open_model(path).checkpoint
    assert np.abs(logits(moved) - exact).max() < 0.1 * exact.std()
    assert_same_bits(logits(moved, "llvm"), logits(moved))


def test_a_gguf_matrix_and_the_table_of_fairy2i_stay_dense_too(tmp_path):
    def shrink(writer):
        writer.tensors[0]["token_embd.weight"].tensor *= np.float32(1e-7)

    path = write_gguf(tmp_path / "m.gguf", kind="F32", edit=shrink)
    assert dense_matrices(path, "q4_0") == dense_matrices(path, "fairy2i") == ["embedding"]


def test_the_choice_follows_the_file(tmp_path):
    assert dense_matrices(with_scaled(tmp_path, np.s_[:], 1e-6)) == ["0.up"]
    assert open_model(write_folder(tmp_path)).checkpoint.tensors["0.up"].format == LAYOUTS["q8_0"]
