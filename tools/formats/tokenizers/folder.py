"""The vocabulary in a Hugging Face model folder."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....refimpl.errors import Error
from ..config import MAX_VOCABULARY
from ..text import read_json, read_text
from .bpe import merge_list_encoder
from .splitters import byte_level_splitter
from .vocabulary import SPACE, Added, Vocabulary, byte_level_gaps, end_spellings, sentencepiece_gaps


def vocabulary_from_folder(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not all((folder / name).exists() for name in vocabulary_files(folder)):
        wanted = " and ".join(vocabulary_files(folder))
        raise Error(f"{folder} has no {wanted}: save one there with transformers, or use a GGUF file")
    try:
        if not path.exists():
            return _vocabulary(_from_merge_list(folder), read_config(folder), str(folder / "vocab.json"))
        return _vocabulary(read_json(path), read_config(folder), str(path))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(
            f"the tokenizer files in {folder} are malformed ({error!r}): download them again"
        ) from None


def vocabulary_files(folder: Path) -> tuple[str, ...]:
    """What must lie beside tokenizer_config.json. Dream is published with no tokenizer.json."""
    if (folder / "tokenizer.json").exists() or read_config(folder).get("tokenizer_class") != "DreamTokenizer":
        return ("tokenizer.json",)
    return "vocab.json", "merges.txt"


def _from_merge_list(folder: Path) -> dict[str, Any]:
    """The tokenizer.json that Dream's files stand for. Its tokenizer is Qwen2's."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version:")]
    return {
        "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": byte_level_splitter("qwen2"),
    }


def read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json. As in transformers, special_tokens_map.json overrides only its older form."""
    paths = folder / "tokenizer_config.json", folder / "special_tokens_map.json"
    config, tokens = (read_json(path) if path.exists() else {} for path in paths)
    return tokens | config if "added_tokens_decoder" in config else config | tokens


def named_spellings(config: dict[str, Any]) -> dict[str, str]:
    """The spellings of "bos_token", "eos_token" and the like."""
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}


def _vocabulary(file: dict[str, Any], config: dict[str, Any], source: str) -> Vocabulary:
    model, normalizer, pre_tokenizer = file["model"], file.get("normalizer"), file.get("pre_tokenizer")
    steps = [*_steps(normalizer), *_steps(pre_tokenizer)]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    sentencepiece = any(SPACE in (step.get("replacement"), step.get("content")) for step in steps)
    if (kind := model.get("type", "BPE")) != "BPE" or not (byte_level or sentencepiece):
        raise Error(f"{source} has an unsupported kind of {kind} model: use byte-level or SentencePiece BPE")
    for key in "continuing_subword_prefix", "end_of_word_suffix":
        if model.get(key):  # decoding would leave it in the text
            raise Error(f"{source} has an unsupported {key}: use byte-level or SentencePiece BPE")

    named = named_spellings(config)
    added = _added_tokens(file, config, named)
    ids: dict[str, int] = model["vocab"] | {spelling: token.id for spelling, token in added.items()}
    if not 0 <= min(ids.values()) <= max(ids.values()) < MAX_VOCABULARY:
        raise ValueError("a token's id is out of range")
    "".join(added).encode()  # raises for a lone surrogate, which `Tokenizer.escape` needs for itself
    spellings = [""] * (max(ids.values()) + 1)
    for spelling, token in ids.items():
        spellings[token] = spelling

    # The library sees each stretch between added tokens alone, and would take every one for the first.
    first_only = [step for step in steps if step.get("prepend_scheme") == "first"]
    space_prefix = not byte_level and any(map(_prepends, steps))
    for step in first_only:
        step["prepend_scheme"] = "never"
    encode_plain = merge_list_encoder(model | {"dropout": None}, normalizer, pre_tokenizer, source)

    def encode(text: str, first: bool) -> list[int]:
        return encode_plain(" " + text if first and first_only and text[0] not in (" ", SPACE) else text)

    bos = _leading_token(file) or (named.get("bos_token") if config.get("add_bos_token") else None)
    ends = frozenset(ids[named[key]] for key in ("eos_token", "eot_token") if named.get(key) in ids)
    unknown = None if byte_level else model["vocab"].get(model.get("unk_token"))
    lacks = (
        byte_level_gaps(model["vocab"])
        if byte_level
        else sentencepiece_gaps(model["vocab"], bool(model.get("byte_fallback")))
    )
    return Vocabulary(
        spellings,
        added,
        byte_level,
        space_prefix,
        ids[bos] if bos else None,
        ends,
        encode,
        unknown,
        lacks if unknown is None else None,
    )


def _added_tokens(file: dict[str, Any], config: dict[str, Any], named: dict[str, str]) -> dict[str, Added]:
    entries = [entry | {"id": int(token)} for token, entry in config.get("added_tokens_decoder", {}).items()]
    added = {
        entry["content"]: Added(
            entry["id"],
            control=bool(entry.get("special")) or bool(end_spellings([entry["content"]])),
            **{flag: bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "single_word")},
        )
        for entry in [*file.get("added_tokens", []), *entries]
    }
    for spelling in named.values():
        if spelling in added:
            added[spelling] = replace(added[spelling], control=True)
        elif spelling in file["model"]["vocab"]:
            added[spelling] = Added(file["model"]["vocab"][spelling], control=True)
    return {spelling: token for spelling, token in added.items() if len(spelling)}


def _steps(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat sequence."""
    if part and part["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in part.get(key, []):
                yield from _steps(step)
    elif part:
        yield part


def _prepends(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")


def _leading_token(file: dict[str, Any]) -> str | None:
    """The spelling of the token that the post-processor puts before a text."""
    for step in _steps(file.get("post_processor")):
        if step["type"] == "RobertaProcessing":
            return str(step["cls"][0])
        if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return str(step["single"][0]["SpecialToken"]["id"])
    return None
