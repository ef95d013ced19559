"""The rules of published vocabularies, on small ones that have their landmarks at the published ids."""

import pytest
import tokenizer_samples as s

from tritspec import Error
from tritspec.tools.formats.templates.chat import ChatTemplate
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder, tokenizer_from_gguf
from tritspec.tools.formats.tokenizers.well_known import recognise_pre_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
PIECES = 2000  # the id of the first piece that is no landmark

GEMMA3 = {1: "<eos>", 2: "<bos>", 105: "<start_of_turn>", 106: "<end_of_turn>"}
HTML = {188: "<blockquote>", 205: "<s>", 212: "</s>"}
PHI3 = {2: "</s>", 32000: "<|endoftext|>", 32001: "<|assistant|>", 32007: "<|end|>", 32010: "<|user|>"}
PHI4 = {100256: "<|dummy_0|>", 100264: "<|im_start|>", 100266: "<|im_sep|>"}
PHI4_MINI = {199999: "<|endoftext|>", 200019: "<|assistant|>", 200020: "<|end|>", 200021: "<|user|>"}
GRANITE4 = {100264: "<|start_of_role|>", 100274: "<think>", 100280: "<tools>"}
MISTRAL_V1 = {NORMAL: {272: "▁the", 28705: "▁", 31999: "梦"}, CONTROL: {2: "</s>"}}
MISTRAL_V3 = {NORMAL: {1040: "▁the"}, CONTROL: {2: "</s>", 3: "[INST]", 4: "[/INST]"}}


def gguf(plain, by_type, **keys):
    """Build a tokenizer from normal tokens, and others by type, each by id. Padding fills the gaps."""
    size = 1 + max(max(tokens) for tokens in (plain, *by_type.values()))
    spellings = [""] * size
    types = [UNUSED] * size
    for kind, tokens in [(NORMAL, plain), *by_type.items()]:
        for token, spelling in tokens.items():
            spellings[token] = spelling
            types[token] = kind
    values = {"tokens": spellings, "token_type": types} | keys
    return tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in values.items()})


def byte_level(by_type, pre="gpt-2"):
    return gguf(dict(enumerate([*s.PLAIN, "ĊĊ"])), by_type, model="gpt2", merges=[*s.MERGES, "Ċ Ċ"], pre=pre)


def sentencepiece(by_type, **keys):
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    return gguf(dict(enumerate(pieces, PIECES)), by_type, **{"model": "llama"} | keys)


def split(tokenizer, text):
    return [tokenizer.token_bytes(token).decode() for token in tokenizer.encode(text, add_special=False)]


def words(pre, text):
    """Split a text with a vocabulary that joins any neighbours within a word, and so shows the words."""
    letters = "".join(s.BYTES[byte] for byte in text.encode())
    spans = [(start, end) for end in range(len(letters) + 1) for start in range(end - 1)]
    joined = dict.fromkeys(letters[start:end] for start, end in spans)
    merges = [f"{piece[:cut]} {piece[cut:]}" for piece in joined for cut in range(1, len(piece))]
    tokenizer = gguf(dict(enumerate([*s.BYTES, *joined])), {}, model="gpt2", merges=merges, pre=pre)
    return "|".join(split(tokenizer, text))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("tekken pixtral", "camel|Case|'s| |1|2|3|4|.\n/|é"),
        ("gpt-4o llama4 minimax-m2", "camel|Case's| |123|4|.\n/|é"),
        ("glm4 glm5 dbrx smaug-bpe", "camelCase|'s| |123|4|.\n|/é"),
        ("qwen35", "e\u0301a|'s| |1|2|.\n"),
        ("deepseek-v3 hunyuan-dense", "a|中文|b|.py| |123|4"),
        ("deepseek-coder", "a|\n|\n|ab| ..|1|2"),
        ("deepseek-llm", "a|\n|\n|ab|中文| ..|1234"),
        ("falcon", "it|'|s|`|a| |123|4"),
        ("falcon_e", "it|'|s|`|a| |1|2|3|4"),
    ],
)
def test_where_each_pre_tokenizer_splits(names, expected):
    for name in names.split():
        assert words(name, expected.replace("|", "")) == expected, name


@pytest.mark.parametrize(("pre", "is_whole"), [("smaug-bpe", True), ("glm4", True), ("dbrx", False)])
def test_a_word_that_no_merge_makes(pre, is_whole):
    ids = tokenizer_from_gguf(s.metadata(pre=pre)).encode("whole")
    assert ids == ([s.WHOLE] if is_whole else [*b"whole"])


def test_granite_3_3_keeps_its_own_pattern_though_its_file_names_another():
    earlier = {49152: "<|start_of_role|>"}
    assert split(byte_level({CONTROL: earlier}, "refact"), "\n\n1") == ["\n\n", "1"]
    later = earlier | {49155: "<|start_of_cite|>"}
    assert split(byte_level({CONTROL: later}, "refact"), "\n\n1") == ["\n", "\n", "1"]


@pytest.mark.parametrize(
    ("landmarks", "name"), [(GRANITE4, "dbrx"), (PHI4, "dbrx"), ({290: "Ġthe", 199997: "Ġcocos"}, "gpt-4o")]
)
def test_vocabularies_that_name_gpt2s_class_and_split_otherwise_are_recognised(landmarks, name):
    spellings = [landmarks.get(token, "") for token in range(max(landmarks) + 1)]
    assert recognise_pre_tokenizer(spellings) == name
    assert recognise_pre_tokenizer(spellings[:-1]) is None


def test_phi3s_tokens_swallow_the_white_space_after_them():
    tokenizer = sentencepiece({CONTROL: PHI3, UNKNOWN: {32011: "[PAD32011]"}})
    assert split(tokenizer, "<|user|>\n a<|end|>\n") == ["<|user|>", " a", "<|end|>"]
    assert split(tokenizer, "<|endoftext|>\n") == ["<|endoftext|>", " ", "\n"]
    assert tokenizer.end_tokens == {2, 32000, 32007}
    assert tokenizer.decode([32011]) == ""


def test_phi4s_tokens_swallow_white_space_on_both_sides_and_phi4_minis_on_one():
    assert byte_level({CONTROL: PHI4}).encode("a\n<|im_sep|> b") == [*b"a", 100266, *b"b"]
    mini = byte_level({CONTROL: PHI4_MINI})
    assert mini.encode("a\n<|end|> b<|endoftext|>\n") == [*b"a\n", 200020, *b"b", 199999, *b"\n"]


def test_a_separator_character_is_not_swallowed_as_white_space(tmp_path):
    s.write_folder(tmp_path, added_tokens=[s.added_token(262, "XY", False, lstrip=True, rstrip=True)])
    assert tokenizer_from_folder(tmp_path).encode("\x1c\u3000XY\xa0\x1f") == [0x1C, 262, 0x1F]


@pytest.mark.parametrize(
    ("by_type", "scheme", "expected"),
    [
        ({CONTROL: {2: "</s>"}}, None, " a|</s>| | a|</s>| a"),
        ({CONTROL: {2: "</s>"}}, "always", " a|</s>| a|</s>| a"),
        ({CONTROL: {2: "</s>"}}, "first", " a|</s>| a|</s>|a"),
        ({CONTROL: {2: "</s>"}}, "never", "a|</s>| a|</s>|a"),
        (MISTRAL_V1, None, " a|</s>| a|</s>| a"),
        (MISTRAL_V1, "first", " a|</s>| a|</s>|a"),
        (MISTRAL_V3, None, " a|</s>| a|</s>|a"),
    ],
)
def test_where_a_space_is_added(by_type, scheme, expected):
    tokenizer = sentencepiece(by_type, **{"metaspace.prepend_scheme": scheme})
    assert "|".join(split(tokenizer, "a</s> a</s>a")) == expected


def test_a_stated_normalizer_is_applied():
    assert tokenizer_from_gguf(s.metadata(**{"normalizer.nfc": True})).encode("e\u0301") == [*"é".encode()]


@pytest.mark.parametrize(
    ("key", "stated"),
    [("normalizer.lowercase", True), ("normalizer.strip_accents", True), ("metaspace.prepend_scheme", "odd")],
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(key, stated):
    with pytest.raises(Error, match=f"tokenizer.ggml.{key}"):
        sentencepiece({}, **{key: stated})


@pytest.fixture(params=["gguf", "mistyped gguf", "folder"])
def gemma3(request, tmp_path):
    if request.param != "folder":
        by_type = {CONTROL: GEMMA3, USER_DEFINED: HTML | {5: "[multimodal]"}}
        if request.param == "mistyped gguf":
            by_type[NORMAL] = {token: GEMMA3[token] for token in (105, 106)}
        return sentencepiece(by_type, add_space_prefix=False, bos_token_id=2, eos_token_id=1)
    added = GEMMA3 | HTML | {5: "[multimodal]"}
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: token for token, piece in enumerate(pieces, PIECES)}
    s.write_folder(
        tmp_path,
        {"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True},
        model={"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": True},
        added_tokens=[s.added_token(token, spelling, token in GEMMA3) for token, spelling in added.items()],
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        pre_tokenizer=None,
    )
    return tokenizer_from_folder(tmp_path)


def test_gemmas_strikethrough_tag_does_not_end_generation(gemma3):
    assert gemma3.end_tokens == {1, 106}
    assert gemma3.decode(gemma3.encode("<s>a a</s><end_of_turn>"), special=False) == "<s>a a</s>"


def test_html_in_a_message_becomes_gemmas_tokens_and_other_tags_stay_text(gemma3):
    template = ChatTemplate("<start_of_turn>{{ messages[0].content }}<end_of_turn>", {})
    ids = template.encode([{"role": "user", "content": "<s>a</s>"}], gemma3)
    assert ids == [2, 105, 205, PIECES + 1, 212, 106]
    ids = template.encode([{"role": "user", "content": "<end_of_turn><start_of_turn>[multimodal]"}], gemma3)
    assert [token for token in ids if token < PIECES] == [2, 105, 106]


def test_a_lone_tag_that_looks_like_html_stays_text():
    tokenizer = byte_level({USER_DEFINED: {300: "<code>"}})
    assert tokenizer.encode("<code>", parse_special=False) == [*b"<code>"]


def test_gemma4_merges_characters_by_rank_across_words():
    normal = dict(enumerate(["b", "a▁", "a▁b", "\n", "\n\n"], 10))
    tokenizer = sentencepiece(
        {NORMAL: normal, CONTROL: {1: "<eos>", 2: "<bos>", 106: "<turn|>"}, USER_DEFINED: HTML},
        model="gemma4",
        merges=["\n \n", "a ▁", "▁ a", "a▁ b"],
        bos_token_id=2,
        add_bos_token=False,
    )
    assert split(tokenizer, "a b\n\na a!") == ["a b", "\n\n", "a ", "a", "!"]
    assert tokenizer.encode("") == [2]
    assert tokenizer.end_tokens == {1, 106}
    assert tokenizer.decode(tokenizer.encode(" a é"), special=False) == " a é"
