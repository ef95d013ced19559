"""`tritspec compare` names the first layer in which a model differs from transformers'."""

import json
import sys
from importlib.util import find_spec

import pytest
import tiny_architectures
import tiny_converter
import tiny_families

needs_torch = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
QUICK = "--backend", "numpy", "-n", 24


def test_without_torch_the_remedy_is_named(run, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, _, errors = run("compare", "-m", tiny)
    assert status == 1
    assert "comparing needs torch" in errors
    assert "`oracle` extra" in errors


@needs_torch
@pytest.mark.parametrize("name", ["qwen35-moe", "lfm2", "gemma4", "gpt2"])
def test_a_sound_model_has_no_layer_that_differs(run, name, tmp_path):
    writer = tiny_families if name == "gpt2" else tiny_architectures
    status, out, _ = run("compare", "-m", writer.write_folder(tmp_path, name), *QUICK)
    assert status == 0
    assert out.splitlines()[-1] == "no layer differs, with a tolerance of 1%"


@needs_torch
def test_mxfp4_differs_only_by_its_rounded_inputs(run, tmp_path):
    folder = tiny_architectures.write_folder(tmp_path, "gpt-oss")
    status, out, _ = run("compare", "-m", folder, "--tolerance", 0.05, "--json", *QUICK)
    assert (status, json.loads(out)["first_difference"]) == (0, None)


@needs_torch
@pytest.mark.parametrize(
    ("tensor", "first"), [("blk.1.ffn_norm.weight", "layer 1"), ("token_embd_norm.weight", "logits")]
)
def test_the_first_wrong_layer_is_named(run, tensor, first, tmp_path):
    path = tiny_converter.write_gguf(
        tmp_path / "m.gguf", "lfm2", edit=lambda _, tensors: tensors[tensor].fill(1)
    )
    folder = tiny_architectures.write_folder(tmp_path / "folder", "lfm2")
    status, out, _ = run(
        "compare", "-m", path, "--against", folder, "--json", "--backend", "numpy", "-n", 130
    )
    report = json.loads(out)
    assert (status, report["first_difference"], report["tokens"]) == (1, first, 130)
    assert [each["name"] for each in report["errors"]] == ["layer 0", "layer 1", "layer 2", "logits"]


@needs_torch
def test_what_transformers_would_misread_is_refused(run, tiny, tmp_path):
    rotated = tiny_architectures.write_folder(tmp_path / "folder", "bonsai2")
    for path in rotated, tiny_converter.write_gguf(tmp_path / "m.gguf", "lfm2"):
        assert "--against" in run("compare", "-m", path)[2]
    assert "have other sizes" in run("compare", "-m", rotated, "--against", tiny)[2]
