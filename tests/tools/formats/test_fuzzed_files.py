"""A short, seeded run of tests/fuzz_readers.py, and the files that once got past a reader."""

import json
import random
from unittest.mock import Mock

import pytest
import tiny_models
from fuzz_mutations import mutate
from fuzz_readers import READERS
from tokenizer_samples import added_token, metadata, write_folder

from tritspec import Error
from tritspec.tools.formats.model import open_model
from tritspec.tools.formats.tokenizers import bpe as tokenizer_bpe
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder, tokenizer_from_gguf

pytestmark = pytest.mark.slow

INPUTS = 150


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_file_loads_or_raises_error(reader, tmp_path):
    samples, rng = READERS[reader](tmp_path), random.Random(0)
    assert all(sample.loads(sample.data) for sample in samples)
    outcomes = {
        sample.loads(mutate(sample.data, sample.words, rng)) for sample in rng.choices(samples, k=INPUTS)
    }
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("model", "added", "message"),
    [
        # tokenizers 1 refuses this file when it loads, and earlier versions only when the token is needed.
        ({"vocab": {"a": 0}, "merges": [], "unk_token": "absent"}, [], "damaged .*Unk token|cannot spell"),
        ({"continuing_subword_prefix": "##"}, [], "unsupported continuing_subword_prefix"),
        ({"vocab": {"a": 2**20}, "merges": []}, [], "out of range"),
        ({}, [added_token(300, "\udbfe", special=True)], "malformed"),
    ],
)
def test_tokenizers_that_once_crashed_or_hung(tmp_path, model, added, message):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]} | model
    with pytest.raises(Error, match=message):
        tokenizer_from_folder(write_folder(tmp_path, model=model, added_tokens=added)).encode("hi")


def test_a_panic_in_the_tokenizers_library_is_an_error(monkeypatch):
    panic = type("PanicException", (BaseException,), {})
    monkeypatch.setattr(
        tokenizer_bpe, "tokenizers", Mock(**{"Tokenizer.from_str.side_effect": panic("index")})
    )
    with pytest.raises(Error, match=r"damaged \(index\)"):
        tokenizer_from_gguf(metadata())


def test_tensors_may_not_share_bytes(tmp_path):
    """Or a wrong offset would load as other weights, and a small file could claim to be a huge model."""
    path = tiny_models.write_folder(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries["lm_head.weight"] = entries["model.embed_tokens.weight"]
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[start:])
    with pytest.raises(Error, match="overlaps"):
        open_model(tmp_path)
