"""The vocabulary in a GGUF file's metadata, read so as to give llama.cpp's ids."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...refimpl.errors import Error
from .config import BITNET_2B
from .tokenizer_bpe import encode_by_scores, merge_list_encoder
from .tokenizer_vocabulary import END_OF_TURN, Added, Vocabulary

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # token types

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_LLADA = _QWEN2.replace(r"\s*[\r\n]+", r"\s*[\r\n]")

# These take a word that is in the vocabulary whole, and want a BOS unless the file says otherwise.
_LLAMA3_NAMES = "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2"

# Each pattern splits the pieces that the one before it left.
PRE_TOKENIZERS = {
    name: patterns
    for names, patterns in {
        "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
        "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": [_GPT2],
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert": [_GPT2],
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": [r"\p{N}", _GPT2],
        f"{_LLAMA3_NAMES} dbrx smaug-bpe": [_LLAMA3],
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 domyn-edge": [_QWEN2],
        "bailingmoe": [_LLADA],
    }.items()
    for name in names.split()
}


def vocabulary_from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    model = value(metadata, "ggml.model", str)
    if model not in ("gpt2", "llama"):
        found = "no tokenizer" if model is None else f"the unsupported tokenizer {model!r}"
        raise Error(
            f"the GGUF file has {found}: use one with 'gpt2' (byte-level BPE) or 'llama' (SentencePiece)"
        )
    byte_level = model == "gpt2"
    spellings = _array(metadata, "tokens", {str})
    types = _array(metadata, "token_type", {int}, default=[NORMAL] * len(spellings))
    # The converter fills a padded vocabulary with these, and older ones typed them as user-defined.
    spellings = [
        "" if kind == UNUSED or (kind == USER_DEFINED and spelling == f"[PAD{token}]") else spelling
        for token, (spelling, kind) in enumerate(zip(spellings, types, strict=True))
    ]
    added = _added_tokens(spellings, types)
    ids = {spelling: token for token, spelling in enumerate(spellings) if spelling}
    named = named_tokens(metadata)

    if byte_level:
        # Microsoft's BitNet file does not name its pre-tokenizer, which is Llama 3's.
        unnamed = "llama-bpe" if metadata.get("general.architecture") in BITNET_2B else "default"
        pre = value(metadata, "ggml.pre", str) or unnamed
        wants_bos, space_prefix = pre in _LLAMA3_NAMES.split(), False
        encode = _byte_level_encoder(ids, _array(metadata, "merges", {str}), pre)
    else:
        wants_bos, space_prefix = True, value(metadata, "ggml.add_space_prefix", bool) is not False
        scores = _array(metadata, "scores", {float, int}, default=[0] * len(spellings))
        for spelling in added:  # plain text must not merge into them
            del ids[spelling]

        def encode(text: str) -> list[int]:
            return encode_by_scores(" " * space_prefix + text, ids, scores, named.get("unknown", 0))

    if (stated := value(metadata, "ggml.add_bos_token", bool)) is not None:
        wants_bos = stated
    return Vocabulary(
        spellings,
        added,
        byte_level,
        space_prefix,
        bos=named.get("bos") if wants_bos else None,
        ends=frozenset(named[role] for role in ("eos", "eot", "eom") if role in named),
        encode=lambda text, first: encode(text),
    )


def named_tokens(metadata: Mapping[str, Any]) -> dict[str, int]:
    """The ids by role: "bos", "eos" and so on. One outside the vocabulary is how some files say "none"."""
    size = len(value(metadata, "ggml.tokens", list) or ())
    named = {"unknown": 0, "bos": 1, "eos": 2} if metadata.get("tokenizer.ggml.model") == "llama" else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        if (token := value(metadata, f"ggml.{role}_token_id", int)) is not None:
            named[role] = token
    return {role: token for role, token in named.items() if 0 <= token < size}


def value(metadata: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    """The value of `tokenizer.<key>`, if there is one."""
    found = metadata.get(f"tokenizer.{key}")
    if found is not None and type(found) is not kind:
        raise _damaged(key, f"is of type {type(found).__name__}, not {kind.__name__}")
    return found


def _array(
    metadata: Mapping[str, Any], name: str, kinds: set[type], default: list[Any] | None = None
) -> list[Any]:
    """The list `tokenizer.ggml.<name>`. Where it has a default, it must be as long."""
    key = f"ggml.{name}"
    found = value(metadata, key, list)
    if found is None:
        if default is None:
            raise _damaged(key, "is missing")
        return default
    if wrong := set(map(type, found)) - kinds:
        raise _damaged(key, f"holds a value of type {wrong.pop().__name__}")
    if default is not None and len(found) != len(default):
        raise _damaged(key, f"has {len(found)} entries for {len(default)} tokens")
    return found


def _damaged(key: str, fault: str) -> Error:
    return Error(f"the GGUF file's tokenizer.{key} {fault}: download or convert the model again")


def _added_tokens(spellings: list[str], types: list[int]) -> dict[str, Added]:
    # Some files type their end of turn as a normal token. In Qwen's, "</s>" really is one.
    ends = END_OF_TURN - {"</s>"}
    return {
        spelling: Added(token, control=kind != USER_DEFINED or spelling in END_OF_TURN)
        for token, (spelling, kind) in enumerate(zip(spellings, types, strict=True))
        if spelling and (kind in (UNKNOWN, CONTROL, USER_DEFINED) or spelling in ends)
    }


def byte_level_splitter(pre: str) -> dict[str, Any]:
    """A named pre-tokenizer, as tokenizer.json would describe it."""
    if pre not in PRE_TOKENIZERS:
        raise Error(
            f"the GGUF file's pre-tokenizer {pre!r} is unsupported: use the model's safetensors instead"
        )
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PRE_TOKENIZERS[pre]
    ]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    return {"type": "Sequence", "pretokenizers": steps}


def _byte_level_encoder(ids: dict[str, int], merges: list[str], pre: str) -> Callable[[str], list[int]]:
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": pre in _LLAMA3_NAMES.split()}
    return merge_list_encoder(model, None, byte_level_splitter(pre), "the GGUF file's tokenizer")
