"""Reads the files of transformers' slow tokenizers: vocab.json with merges.txt, and tokenizer.model."""

from pathlib import Path
from typing import Any

from ....refimpl.errors import Error
from ..text import read_json, read_text, reading
from .splitters import byte_level_splitter
from .tokenizer_json import BaseVocabulary, from_tokenizer_json
from .vocabulary import BYTE_LETTERS, SPACE
from .well_known import recognise_pre_tokenizer

MAX_MODEL_BYTES = 2**26  # of tokenizer.model; Gemma's, with 262,144 pieces, has under 5 MB

# Protocol buffers merge when they are joined. This one sets `normalizer_spec.add_dummy_prefix` to false.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"

# A list of merges does not say how text is split into words. The tokenizer's class does, or the model's type.
_PRE_TOKENIZER_OF = {
    **dict.fromkeys(("gpt2", "gptneox", "roberta"), "gpt-2"),
    **dict.fromkeys(("qwen2", "qwen3", "dream"), "qwen2"),
}
_COMPOSES = {"gptneox", "qwen2", "qwen3", "dream"}  # these normalise text to NFC
_ROBERTAS_CONTROLS = "<s>", "<pad>", "</s>", "<unk>", "<mask>"


def from_merge_list(folder: Path, config: dict[str, Any]) -> BaseVocabulary:
    ids = read_json(folder / "vocab.json")
    lines = (line.strip(" ") for line in read_text(folder / "merges.txt").split("\n"))
    merges = [line for line in lines if line and not line.startswith("#version:")]
    if not merges and any(spelling[1:] and spelling[0] == BYTE_LETTERS[ord(" ")] for spelling in ids):
        raise Error(f"{folder / 'merges.txt'} is empty, though the vocabulary has words: download it again")
    kind = _tokenizer_kind(folder, config)
    # The vocabulary comes first, since SmolLM, Granite 4 and Phi-4 name GPT-2's class and split otherwise.
    name = recognise_pre_tokenizer(sorted(ids, key=ids.__getitem__)) or _PRE_TOKENIZER_OF.get(kind)
    if name is None:
        raise Error(
            f"{folder} has no tokenizer.json, and nothing says how its merges.txt splits text into words: "
            "set tokenizer_class in tokenizer_config.json to GPT2Tokenizer or Qwen2Tokenizer"
        )
    file = {
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "normalizer": {"type": "NFC"} if kind in _COMPOSES else None,
        "pre_tokenizer": byte_level_splitter(name),
        "added_tokens": [
            {"id": ids[spelling], "content": spelling, "special": True, "lstrip": spelling == "<mask>"}
            for spelling in (_ROBERTAS_CONTROLS if kind == "roberta" else ["<|endoftext|>"])
            if spelling in ids
        ],
    }
    base = from_tokenizer_json(file, str(folder / "vocab.json"))
    prefix = " " if config.get("add_prefix_space") else ""
    return base._replace(
        leading_token="<s>" if kind == "roberta" else None,
        encode=lambda text, first: base.encode(prefix + text.removeprefix(prefix), first),
    )


def _tokenizer_kind(folder: Path, config: dict[str, Any]) -> str:
    """Return the tokenizer's class without its suffix, or else the model's type, in lower case."""
    model = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    names = config.get("tokenizer_class"), model.get("tokenizer_class"), model.get("model_type")
    kinds = (str(name).removesuffix("Fast").removesuffix("Tokenizer").lower() for name in names)
    return next((kind for kind in kinds if kind in _PRE_TOKENIZER_OF), "")


def from_sentencepiece_model(folder: Path, config: dict[str, Any]) -> BaseVocabulary:
    from sentencepiece import SentencePieceProcessor  # late, since few folders need it

    path = folder / "tokenizer.model"
    with reading(path), path.open("rb") as file:
        content = file.read(MAX_MODEL_BYTES + 1)
    if not 0 < len(content) <= MAX_MODEL_BYTES:
        raise Error(f"{path} is empty or has over {MAX_MODEL_BYTES >> 20} MiB: download it again")
    try:
        model = SentencePieceProcessor(model_proto=content)
        unprefixed = SentencePieceProcessor(model_proto=content + _NO_DUMMY_PREFIX)
    except RuntimeError:
        raise Error(
            f"{path} is not a SentencePiece model: save a tokenizer.json beside it with transformers"
        ) from None

    ids = {model.id_to_piece(token): token for token in range(len(model))}
    controls = [
        {"id": token, "content": spelling, "special": True}
        for spelling, token in ids.items()
        if model.is_control(token) or model.is_unknown(token)
    ]
    space_prefix = model.normalize("a").startswith(SPACE) and config.get("add_prefix_space") is not False
    wants_bos = config.get("add_bos_token", True) and model.bos_id() >= 0

    def encode(text: str, first: bool) -> list[int]:
        # As in transformers, only a `legacy` tokenizer also puts a space after an added token.
        is_prefixed = space_prefix and (first or config.get("legacy")) and text[0] not in (" ", SPACE)
        return list((model if is_prefixed else unprefixed).encode(text))

    leading_token = model.id_to_piece(model.bos_id()) if wants_bos else None
    return BaseVocabulary(ids, controls, False, space_prefix, leading_token, encode, model.unk_id(), None)
