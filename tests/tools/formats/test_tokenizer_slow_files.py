"""A folder with no tokenizer.json gives the ids that transformers gives."""

import json
import shutil

import pytest
import tiny_models
import tokenizer_samples as s
from test_tokenizer_sentencepiece import train

from tritspec import LLM, Error
from tritspec.tools.formats.templates.chat import template_from_folder
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder

VOCABULARY = [*s.PLAIN, "<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>"]
END, START = len(s.PLAIN), len(s.PLAIN) + 1
TEXTS = ["hi hi 1234", " hi  12", "e\u0301<|endoftext|>hi", "the banana<tool> the<|go|>the \N{SNOWMAN}"]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_merges(folder, **config):
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *s.MERGES, ""]), "utf-8")
    ids = {spelling: token for token, spelling in enumerate(VOCABULARY)}
    return with_added_tokens(write(folder, vocab=ids), len(ids), config)


def write_pieces(folder, prefix=True, **config):
    oracle, _ = train(prefix)
    (folder / "tokenizer.model").write_bytes(oracle.serialized_model_proto())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | config
    return with_added_tokens(folder, len(oracle), config), oracle


def with_added_tokens(folder, size, config):
    specials = {"additional_special_tokens": ["<|go|>"]}
    return write(
        folder, tokenizer_config=config | specials, added_tokens={"<tool>": size, "<|go|>": size + 1}
    )


@pytest.mark.parametrize(
    ("config", "text", "ids"),
    [
        ({"tokenizer_class": "GPT2Tokenizer"}, "hi 1234<|endoftext|>", [s.HI, 32, s.N1234, END]),
        ({"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}, "hi hi", [s.SPACE_HI] * 2),
        ({"tokenizer_class": "Qwen2Tokenizer"}, "12e\u0301", [*"12\u00e9".encode()]),
        ({"tokenizer_class": "RobertaTokenizer"}, "hi <mask>", [START, s.HI, len(VOCABULARY) - 1]),
    ],
)
def test_the_class_says_how_a_list_of_merges_splits_text(tmp_path, config, text, ids):
    assert tokenizer_from_folder(write_merges(tmp_path, **config)).encode(text) == ids


def test_the_models_type_stands_in_for_a_class_and_nothing_is_guessed(tmp_path):
    with pytest.raises(Error, match="set tokenizer_class in tokenizer_config"):
        tokenizer_from_folder(write_merges(tmp_path))
    assert tokenizer_from_folder(write(tmp_path, config={"model_type": "qwen3"})).encode("12") == [*b"12"]


def test_a_list_of_merges_that_was_lost_is_refused(tmp_path):
    (write_merges(tmp_path, tokenizer_class="GPT2Tokenizer") / "merges.txt").write_text("")
    with pytest.raises(Error, match=r"merges\.txt is empty"):
        tokenizer_from_folder(tmp_path)


def test_added_tokens_come_from_their_own_file(tmp_path):
    tokenizer = tokenizer_from_folder(write_merges(tmp_path, tokenizer_class="GPT2Tokenizer"))
    ids = tokenizer.encode("<tool>hi<|go|>")
    assert ids == [len(VOCABULARY), s.HI, len(VOCABULARY) + 1]
    assert tokenizer.decode(ids, special=False) == "<tool>hi"


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model(tmp_path, prefix):
    folder, oracle = write_pieces(tmp_path, prefix)
    tokenizer, text = tokenizer_from_folder(folder), "the banana \N{SNOWMAN}\n12"
    assert tokenizer.encode(text) == [1, *oracle.encode(text)]
    assert tokenizer.decode(tokenizer.encode(text), special=False) == text
    assert tokenizer.end_tokens == {2}
    assert 2 not in tokenizer.encode("</s>", parse_special=False)


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n"])
def test_a_tokenizer_model_of_another_kind_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(Error, match=r"tokenizer\.model is (empty|not a SentencePiece model)"):
        tokenizer_from_folder(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: write_merges(folder, tokenizer_class="GPT2Tokenizer"),
        lambda folder: write_merges(folder, tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
        lambda folder: write_merges(folder, tokenizer_class="Qwen2Tokenizer"),
        lambda folder: write_pieces(folder, legacy=True)[0],
        lambda folder: write_pieces(folder, legacy=False)[0],
        lambda folder: write_pieces(folder, add_prefix_space=False, add_bos_token=False)[0],
    ],
)
def test_transformers_agrees(tmp_path, make):
    transformers = pytest.importorskip("transformers")
    ours = tokenizer_from_folder(make(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_smollm2_needs_no_tokenizer_json(smol, tmp_path):
    whole = tokenizer_from_folder(smol)
    model = json.loads((smol / "tokenizer.json").read_text("utf-8"))["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (tmp_path / "merges.txt").write_text("\n".join(merges), "utf-8")
    shutil.copy(smol / "tokenizer_config.json", write(tmp_path, vocab=model["vocab"]))
    text = "<|im_start|>It's   1984,\n\n  or 2 o'clock."
    assert tokenizer_from_folder(tmp_path).encode(text) == whole.encode(text)


def test_a_model_runs_from_a_list_of_merges(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").write_text(" \r\n \r\n".join(tiny_models.MERGES), "utf-8-sig")
    config = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    config |= {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": tiny_models.CONTROLS}
    write(folder, vocab={token: i for i, token in enumerate(tiny_models.TOKENS)}, tokenizer_config=config)
    messages = [{"role": "user", "content": "the rain"}]
    with LLM(folder) as ours, LLM(tiny) as whole:
        assert ours.chat(messages).tokens == whole.chat(messages).tokens


@pytest.mark.parametrize(
    "files",
    [{"chat_template": {"chat_template": "T"}}, {"tokenizer_config": {"chat_template": {"default": "T"}}}],
)
def test_other_places_for_a_template(tmp_path, files):
    assert template_from_folder(write(tmp_path, **files)).source == "T"
