import codecs

import pytest
from tokenizer_samples import metadata, write_folder

from tritspec.refimpl.errors import Error
from tritspec.tools.formats.model import open_tokenizer
from tritspec.tools.formats.ngram import corpus as ngram_corpus
from tritspec.tools.formats.ngram.corpus import read_tokens
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_gguf

TEXT = "hi hi  1234 <|stop|> é😀 hi\n\n\t\t12 hi.\n" * 40
BYTE_LEVEL = metadata(add_bos_token=True)
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "h", "i", "hi", "▁hi", "▁▁"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1],
    "tokenizer.ggml.scores": [0.0] * 9,
}


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(ngram_corpus, "PIECE", 23)

    def read(data, settings=BYTE_LEVEL):
        (path := tmp_path / "text").write_bytes(data)
        return [token for piece in read_tokens(path, tokenizer_from_gguf(settings)) for token in piece]

    return read


@pytest.mark.parametrize("settings", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
def test_pieces_give_the_ids_of_the_whole_text(tokens, settings):
    assert tokens(TEXT.encode(), settings) == tokenizer_from_gguf(settings).encode(TEXT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(tokens, encoding, end):
    assert tokens(TEXT.replace("\n", end).encode(encoding)) == tokens(TEXT.encode())


def test_a_text_with_no_spaces_loses_nothing(tokens):
    assert bytes(tokens(("語" * 100).encode())[1:]).decode() == "語" * 100


def test_an_empty_text_has_no_tokens(tokens):
    assert tokens(b"") == tokens(codecs.BOM_UTF8) == []


@pytest.mark.parametrize(
    ("tail", "message"),
    [(b"\xe9 ", "bad byte at line 31"), (b"\xc3", "bad byte at line 31"), (b"\0", "NUL at line 31")],
)
def test_what_is_not_text_is_placed(tokens, tail, message):
    with pytest.raises(Error, match=message):
        tokens(b"hi\r\n" * 30 + tail)


def test_a_tokenizer_opens_without_weights(tmp_path):
    assert open_tokenizer(str(write_folder(tmp_path))).encode("hi!") == [256, 33]
