import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizer_samples as s
from hypothesis import given, settings
from hypothesis import strategies as st

from tritspec.refimpl.errors import Error
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder, tokenizer_from_gguf

DATA = Path(__file__).resolve().parents[4] / "shared" / "data"
TEXTS = st.lists(st.text(max_size=6) | st.sampled_from([*s.CONTROL, *s.SHOWN, " hi", "<", "|>"])).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", params=["gguf", "folder"])
def tokenizer(request, tmp_path_factory):
    if request.param == "gguf":
        return tokenizer_from_gguf(s.metadata(add_bos_token=True))
    return tokenizer_from_folder(s.write_folder(tmp_path_factory.mktemp("model"), {"add_bos_token": True}))


def test_gpt2_cases_through_gguf():
    if not DATA.exists():
        pytest.skip("needs llama.cpp's cases in ../shared/data")
    hub = pytest.importorskip("huggingface_hub")
    name = "openai-community/gpt2", "tokenizer.json"
    try:
        path = hub.try_to_load_from_cache(*name) or hub.hf_hub_download(*name)
    except Exception as error:
        pytest.skip(f"cannot download GPT-2's tokenizer: {error}")
    model = json.loads(Path(path).read_bytes())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    gpt2 = tokenizer_from_gguf(s.metadata(tokens=tokens, merges=model["merges"], token_type=None))
    texts = (DATA / "ggml-vocab.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (DATA / "ggml-vocab-gpt-2.out").read_text().splitlines()
    assert len(texts) >= 45
    for text, line in zip(texts, lines, strict=True):
        assert gpt2.encode(text) == [int(token) for token in line.split()]
        assert gpt2.decode(gpt2.encode(text)) == text


def test_special_ids(tokenizer):
    assert (tokenizer.size, tokenizer.bos, tokenizer.end_tokens) == (269, s.BOS, {s.EOS, s.IM_END})


def test_one_bos(tokenizer):
    assert tokenizer.encode("hi hi") == tokenizer.encode("<|begin|>hi hi") == [s.BOS, s.HI, s.SPACE_HI]
    assert tokenizer.encode("") == [s.BOS]
    assert tokenizer.encode("hi", add_special=False) == [s.HI]


def test_spellings_as_tokens_or_text(tokenizer):
    text = "<|im_end|></think>\t\t"
    assert tokenizer.encode(text) == [s.BOS, s.IM_END, s.END_THINK, s.TABS]
    assert tokenizer.encode(text, parse_special=False) == [s.BOS, *b"<|im_end|></t", s.HI, *b"nk>", s.TABS]


def test_overlapping_spellings_stay_text():
    metadata = s.metadata(tokens=[*s.BYTES, "<a<", "<b>", "中"], merges=[], token_type=[1] * 256 + [3] * 3)
    assert tokenizer_from_gguf(metadata).encode("<a<b>中", parse_special=False) == [*"<a<b>中".encode()]


def test_decode(tokenizer):
    ids = [s.BOS, s.THINK, s.SPACE_HI, 269, 10**6, -1, 0xFF, s.IM_END]
    assert tokenizer.decode(ids) == "<|begin|><think> hi\ufffd<|im_end|>"
    assert tokenizer.decode(ids, special=False) == "<think> hi\ufffd"
    assert [tokenizer.token_bytes(token) for token in range(256)] == [bytes([byte]) for byte in range(256)]


@seeded
@given(TEXTS)
def test_round_trip(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, add_special=False)) == text
    plain = tokenizer.encode(text, add_special=False, parse_special=False)
    assert tokenizer.decode(plain, special=False) == text
    assert not {s.THINK, s.END_THINK} & set(plain)


@seeded
@given(st.lists(st.integers(0, 275)), st.integers(0, 5))
def test_stream_continues_any_prompt(tokenizer, ids, cut):
    stream = tokenizer.stream(ids[:cut])
    text = "".join(map(tokenizer.stream().push, ids[:cut])) + "".join(map(stream.push, ids[cut:]))
    assert text + stream.flush() == tokenizer.decode(ids, special=False)


def test_stream_holds_back_part_of_a_character(tokenizer):
    stream = tokenizer.stream()
    assert [stream.push(token) for token in [*"🙂".encode(), s.EOS, 0xC3]] == ["", "", "", "🙂", "", ""]
    assert stream.flush() == "\ufffd"


@pytest.mark.parametrize("parse_special", [True, False])
@pytest.mark.parametrize("text", ["a\udce9", "<\udbfe|stop|>"])
def test_lone_surrogate(tokenizer, text, parse_special):
    with pytest.raises(Error, match=r"lone surrogate U\+D... at index 1"):
        tokenizer.encode(text, parse_special=parse_special)


def test_threads_with_different_options(tokenizer):
    def encode(i):
        return tokenizer.encode("hi<|stop|>" * 20, parse_special=i % 2 == 0)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, range(100))) == [encode(0), encode(1)] * 50


def test_fingerprint_ignores_format_and_padding(tokenizer):
    tokens, types = (s.metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    padded = tokenizer_from_gguf(
        s.metadata(tokens=[*tokens, "[PAD269]", "[PAD270]"], token_type=[*types, 5, 4])
    )
    swapped = tokenizer_from_gguf(s.metadata(tokens=[tokens[1], tokens[0], *tokens[2:]]))
    assert padded.fingerprint == tokenizer.fingerprint != swapped.fingerprint
    assert padded.decode([269, 270]) == ""


@pytest.mark.parametrize(
    ("pre", "ids"),
    [
        ("default", [s.N123, *b"4\nwhole"]),
        ("gpt-2", [s.N1234, *b"\nwhole"]),
        ("smollm", [*b"1234\nwhole"]),
        ("qwen2", [*b"1234\nwhole"]),
        ("llama-bpe", [s.BOS, s.N123, *b"4\n", s.WHOLE]),
    ],
)
def test_pre_tokenizers(pre, ids):
    assert tokenizer_from_gguf(s.metadata(pre=pre)).encode("1234\nwhole") == ids


def test_gguf_special_ids():
    metadata = s.metadata(
        pre="llama3", add_bos_token=False, eos_token_id=2**32 - 1, eot_token_id=7, eom_token_id=8
    )
    tokenizer = tokenizer_from_gguf(metadata)
    assert (tokenizer.bos, tokenizer.end_tokens) == (None, {7, 8, s.IM_END})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "no tokenizer"),
        ({"model": "bert"}, "unsupported tokenizer 'bert'"),
        ({"pre": "unheard"}, "pre-tokenizer 'unheard' is unsupported"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1]}, "tokens holds a value of type int"),
        ({"token_type": [1]}, "1 entries for 269 tokens"),
        ({"merges": ["h"]}, "not a pair"),
        ({"bos_token_id": "1"}, "bos_token_id is of type str, not int"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
    ],
)
def test_bad_gguf(changes, message):
    with pytest.raises(Error, match=message):
        tokenizer_from_gguf(s.metadata(**changes))


def test_bos_from_the_post_processor_and_no_truncation(tmp_path):
    single = [{"SpecialToken": {"id": "<|begin|>"}}, {"Sequence": {"id": "A"}}]
    steps = [{"type": "ByteLevel"}, {"type": "TemplateProcessing", "single": single}]
    s.write_folder(
        tmp_path,
        post_processor={"type": "Sequence", "processors": steps},
        truncation={"max_length": 2},
        padding={"strategy": {"Fixed": 9}},
    )
    assert tokenizer_from_folder(tmp_path).encode("abc") == [s.BOS, *b"abc"]


def test_special_tokens_map(tmp_path):
    (s.write_folder(tmp_path) / "special_tokens_map.json").write_text('{"eos_token": {"content": "whole"}}')
    tokenizer = tokenizer_from_folder(tmp_path)
    assert (tokenizer.bos, tokenizer.end_tokens) == (None, {s.WHOLE, s.IM_END})


@pytest.mark.parametrize(
    ("flag", "ids"),
    [
        ("lstrip", [*b"a", 262, *b" b", 262]),
        ("rstrip", [*b"a ", 262, *b"b", 262]),
        ("single_word", [*b"a ", 262, *b" bXY"]),
    ],
)
def test_flags_of_added_tokens(tmp_path, flag, ids):
    s.write_folder(tmp_path, added_tokens=[s.added_token(262, "XY", False, **{flag: True})])
    assert tokenizer_from_folder(tmp_path).encode("a XY bXY") == ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "malformed"),
        ({"model": {"type": "WordPiece"}}, "unsupported kind of WordPiece"),
        ({"added_tokens": [{"id": 2**40, "content": "x"}]}, "out of range"),
        ({"added_tokens": [{"id": 3, "content": 3}]}, "malformed"),
        ({"normalizer": {"type": "Unheard"}}, "damaged"),
    ],
)
def test_bad_folder(tmp_path, changes, message):
    with pytest.raises(Error, match=r"has no tokenizer\.json"):
        tokenizer_from_folder(tmp_path)
    with pytest.raises(Error, match=message):
        tokenizer_from_folder(s.write_folder(tmp_path, **changes))


def test_an_encoder_that_compiles_in_the_background_gives_the_same_ids_and_errors(tmp_path, monkeypatch):
    expected = tokenizer_from_folder(s.write_folder(tmp_path)).encode("hi there")
    monkeypatch.setattr("tritspec.tools.formats.tokenizers.bpe.LONG_JSON", 0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer_from_folder(tmp_path).encode, ["hi there"] * 4)) == [expected] * 4
    s.write_folder(tmp_path, normalizer={"type": "Unheard"})
    with pytest.raises(Error, match="damaged"):
        tokenizer_from_folder(tmp_path).encode("hi")
