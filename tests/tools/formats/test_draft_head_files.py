"""A checkpoint's multi-token head is found beside its model, and never gets in the model's way."""

import numpy as np
import pytest
from tiny_architectures import PROMPT, WIDTH, write_folder
from tiny_converter import write_gguf
from tiny_families import worst_error

from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.refimpl.weights import LAYOUTS
from tritspec.tools.formats.model import open_model


def head_logits(path):
    files = open_model(path, "none")
    _, head = load_models(
        get_backend("numpy"), [ModelPlan(files.checkpoint, 8), ModelPlan(files.draft_head, 8)]
    )
    hidden = np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)
    return head.step(chain(PROMPT[:8], logits=8), hidden=hidden).logits


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen35", "fused"), ("qwen35-moe", "apart"), ("bonsai2", "apart")]
)
def test_a_gguf_file_has_the_folders_head(name, layout, tmp_path):
    paths = write_gguf(tmp_path / "model.gguf", name, layout), write_folder(tmp_path / "folder", name)
    assert worst_error(*map(head_logits, paths)) < 0.001


def make_ternary(weights):
    weights.update({name: np.sign(weights[name]) for name in ("model.embed_tokens.weight", "lm_head.weight")})


@pytest.mark.parametrize("inputs", ["int8", "float"])
def test_it_shares_the_models_tables_and_no_other_weight(inputs, tmp_path):
    files = open_model(write_folder(tmp_path, "qwen35-moe", edit=make_ternary), inputs=inputs)
    model, head = files.checkpoint.tensors, files.draft_head.tensors
    assert {name for name in head if head[name] is model.get(name)} == {"embedding", "head"}
    assert head["0.up"].format == model["0.up"].format == LAYOUTS["q8_0"]
    assert head["0.up"].read.digest() != model["0.up"].read.digest()


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: [weights.pop(name) for name in list(weights) if name.startswith("mtp.")],
        lambda weights: weights.pop("mtp.fc.weight"),
        lambda weights: weights.update({"mtp.fc.weight": weights["mtp.fc.weight"][1:]}),
        lambda weights: weights.update({"mtp.fc.weight": np.int32(weights["mtp.fc.weight"])}),
        lambda weights: weights.update({"mtp.embed_tokens.weight": weights["model.embed_tokens.weight"]}),
    ],
)
def test_a_head_that_cannot_be_followed_is_left_out(edit, tmp_path):
    assert open_model(write_folder(tmp_path, "qwen35", edit=edit)).draft_head is None


def test_so_is_one_in_a_gguf_file(tmp_path):
    path = write_gguf(
        tmp_path / "m.gguf", "qwen35", edit=lambda _, tensors: tensors.pop("blk.3.nextn.eh_proj.weight")
    )
    assert open_model(path).draft_head is None
