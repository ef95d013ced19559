"""SentencePiece vocabularies, against the sentencepiece package on a model trained here."""

import io
import random

import pytest
import tokenizer_samples as s
from hypothesis import given, settings
from hypothesis import strategies as st

from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder, tokenizer_from_gguf

sentencepiece = pytest.importorskip("sentencepiece")

WORDS = ["the", "then", "there", "aaaa", "banana", "größe", "中文", "12", " ", "<s", ">"]
TEXTS = st.lists(
    st.sampled_from([*WORDS, " ", "a", "\n"]) | st.characters(codec="utf-8", exclude_characters="▁")
)


def train(prefix):
    rng, model = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(WORDS, k=8)) for _ in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefix,
        num_threads=1,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(len(oracle)))
    metadata = {
        "model": "llama",
        "tokens": oracle.id_to_piece(ids),
        "scores": oracle.get_score(ids),
        "token_type": [2, 3, 3] + [6 if oracle.is_byte(token) else 1 for token in ids[3:]],
        "add_space_prefix": prefix,
    }
    return oracle, tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in metadata.items()})


@pytest.fixture(scope="module")
def models():
    return {prefix: train(prefix) for prefix in (True, False)}


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(TEXTS.map("".join), st.booleans())
def test_ids_and_round_trip(models, text, prefix):
    oracle, tokenizer = models[prefix]
    ids = tokenizer.encode(text, parse_special=False)
    assert ids == [1, *oracle.encode(text)]
    assert tokenizer.decode(ids, special=False) == text


def test_text_after_a_control_token_gets_a_space(models):
    oracle, tokenizer = models[True]
    assert tokenizer.encode("the</s>the") == [1, *oracle.encode("the"), 2, *oracle.encode("the")]
    assert tokenizer.end_tokens == {2}


def test_stream_keeps_the_space_after_a_prompt(models):
    oracle, tokenizer = models[True]
    the = oracle.piece_to_id("▁the")
    assert [tokenizer.stream(after).push(the) for after in ([], [1], [1, the])] == ["the", "the", " the"]


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer"])
def test_folder(models, tmp_path, scheme):
    oracle, from_gguf = models[True]
    vocab = {oracle.id_to_piece(token): token for token in range(len(oracle))}
    pairs = [[piece[:cut], piece[cut:]] for piece in vocab for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    s.write_folder(
        tmp_path,
        {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True},
        model={"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
        added_tokens=[s.added_token(i, oracle.id_to_piece(i), True) for i in range(3)],
        normalizer=normalizer if scheme == "normalizer" else None,
        pre_tokenizer=None if scheme == "normalizer" else metaspace,
    )
    tokenizer, text = tokenizer_from_folder(tmp_path), "the banana 🙂"
    assert tokenizer.encode(text) == [1, *oracle.encode(text)]
    assert tokenizer.decode(tokenizer.encode(text)) == "<s>" + text
    assert tokenizer.decode(tokenizer.encode("a</s>a")) == (
        "<s>a</s>a" if scheme == "first" else "<s>a</s> a"
    )
    assert tokenizer.fingerprint == from_gguf.fingerprint


@pytest.mark.parametrize("text", ["hello", " hello world", '{"a": 1}', "\né<s>"])
def test_exact_ids_add_no_space_and_lose_none(models, text):
    tokenizer = models[True][1]
    ids = tokenizer.encode_exactly(text)
    assert "".join(map(tokenizer.stream(exact=True).push, ids)) == text
    assert tokenizer.reserved_tokens.isdisjoint(ids)
