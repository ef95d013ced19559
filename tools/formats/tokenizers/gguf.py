"""The vocabulary in a GGUF file's metadata, read so as to give llama.cpp's ids."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ....refimpl.errors import Error
from ..config import BITNET_2B
from .bpe import encode_by_scores, merge_list_encoder
from .splitters import PRE_TOKENIZERS, WANT_BOS, WHOLE_WORDS, byte_level_splitter, recognise_pre_tokenizer
from .vocabulary import Added, Vocabulary, byte_level_gaps, end_spellings, sentencepiece_gaps

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # token types

_CODE_ENDS = ("fim_pad", "fim_rep", "fim_sep")  # a code model's padding, next repository and next file

# The architectures whose models all share one pre-tokenizer. Microsoft's BitNet file names none.
_PRE_TOKENIZER_OF = {
    **dict.fromkeys(BITNET_2B, "llama-bpe"),
    **dict.fromkeys(("qwen2", "qwen3", "dream"), "qwen2"),
    "llada": "bailingmoe",
}


def vocabulary_from_gguf(metadata: Mapping[str, Any], pre_tokenizer: str | None = None) -> Vocabulary:
    model = value(metadata, "ggml.model", str)
    if model not in ("gpt2", "llama"):
        found = "no tokenizer" if model is None else f"the unsupported tokenizer {model!r:.60}"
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
    ids = {spelling: token for token, spelling in enumerate(spellings) if spelling}
    added = _added_tokens(spellings, types, str(metadata.get("general.name")))
    named = named_tokens(metadata)

    if byte_level:
        pre = _pre_tokenizer_name(metadata, spellings, pre_tokenizer)
        wants_bos = pre in WANT_BOS
        space_prefix = False
        unknown = None
        lacks = byte_level_gaps(ids)
        encode = _byte_level_encoder(ids, _array(metadata, "merges", {str}), pre)
    else:
        if pre_tokenizer is not None:
            raise Error("a SentencePiece vocabulary has no pre-tokenizer: leave out --pre-tokenizer")
        wants_bos = True
        space_prefix = value(metadata, "ggml.add_space_prefix", bool) is not False
        scores = _array(metadata, "scores", {float, int}, default=[0] * len(spellings))
        for spelling in added:  # plain text must not merge into them
            del ids[spelling]
        unknown = named.get("unknown")
        if unknown in (named.get("bos"), named.get("eos")):
            unknown = None
        lacks = sentencepiece_gaps(ids, byte_fallback=True) if unknown is None else None

        def encode(text: str) -> list[int]:
            return encode_by_scores(" " * space_prefix + text, ids, scores, unknown or 0)

    if (stated := value(metadata, "ggml.add_bos_token", bool)) is not None:
        wants_bos = stated
    return Vocabulary(
        spellings,
        added,
        byte_level,
        space_prefix,
        bos=named.get("bos") if wants_bos else None,
        ends=frozenset(named[role] for role in ("eos", "eot", "eom", *_CODE_ENDS) if role in named),
        encode=lambda text, first: encode(text),
        unknown=unknown,
        lacks=lacks,
    )


def named_tokens(metadata: Mapping[str, Any]) -> dict[str, int]:
    """The ids by role: "bos", "eos" and so on. One outside the vocabulary is how some files say "none"."""
    size = len(value(metadata, "ggml.tokens", list) or ())
    named = {"unknown": 0, "bos": 1, "eos": 2} if metadata.get("tokenizer.ggml.model") == "llama" else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding", "mask", *_CODE_ENDS):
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
    """The list `tokenizer.ggml.<name>`. Where it has a default, it has an entry for each token."""
    key = f"ggml.{name}"
    found = value(metadata, key, list)
    if found is None:
        if default is None:
            raise _damaged(key, "is missing")
        return default
    if wrong := set(map(type, found)) - kinds:
        raise _damaged(key, f"holds a value of type {wrong.pop().__name__}")
    if default is None:
        return found
    if len(found) < len(default):
        raise _damaged(key, f"has {len(found)} entries for {len(default)} tokens")
    return found[: len(default)]


def _damaged(key: str, fault: str) -> Error:
    return Error(f"the GGUF file's tokenizer.{key} {fault}: download or convert the model again")


def _added_tokens(spellings: list[str], types: list[int], model_name: str) -> dict[str, Added]:
    ends = end_spellings(spellings)
    # Some files type their end of turn as a normal token. In Qwen's, "</s>" really is one.
    mistyped = ends - {"</s>"}
    added = {
        spelling: Added(token, control=kind != USER_DEFINED or spelling in ends)
        for token, (spelling, kind) in enumerate(zip(spellings, types, strict=True))
        if spelling and (kind in (UNKNOWN, CONTROL, USER_DEFINED) or spelling in mistyped)
    }
    # GGUF cannot say that Phi-3's tokens swallow the white space after them. llama.cpp goes by the name too.
    if "phi-3" in model_name.lower() or "phi3" in model_name.lower():
        for spelling in added.keys() - {"<unk>", "<s>", "<|endoftext|>"}:
            added[spelling] = replace(added[spelling], rstrip=True)
    return added


def _pre_tokenizer_name(metadata: Mapping[str, Any], spellings: list[str], given: str | None) -> str:
    """The user's choice, or the file's, or the one that the vocabulary or the architecture settles."""
    if given is not None:
        if not isinstance(given, str) or given not in PRE_TOKENIZERS:
            raise Error(
                f"there is no pre-tokenizer {given!r:.60}: choose from {', '.join(sorted(PRE_TOKENIZERS))}"
            )
        return given
    name = (
        value(metadata, "ggml.pre", str)
        or recognise_pre_tokenizer(spellings)
        or _PRE_TOKENIZER_OF.get(str(metadata.get("general.architecture")))
    )
    if name is None:
        raise Error(
            "the GGUF file has no tokenizer.ggml.pre, so how it splits text into words is unknown: name its "
            "pre-tokenizer with --pre-tokenizer (pre_tokenizer= in Python), such as llama-bpe, qwen2 or gpt-2"
        )
    if name not in PRE_TOKENIZERS:
        raise Error(
            f"the GGUF file's pre-tokenizer {name!r:.60} is unsupported: use the model's safetensors, "
            "or name an equal one with --pre-tokenizer"
        )
    return name


def _byte_level_encoder(ids: dict[str, int], merges: list[str], pre: str) -> Callable[[str], list[int]]:
    def build(vocabulary: dict[str, int], pairs: list[str] | list[list[str]]) -> Callable[[str], list[int]]:
        model = {"type": "BPE", "vocab": vocabulary, "merges": pairs, "ignore_merges": pre in WHOLE_WORDS}
        return merge_list_encoder(model, None, byte_level_splitter(pre), "the GGUF file's tokenizer")

    try:
        return build(ids, merges)
    except Error:
        # llama.cpp also takes merges of pieces that have no id, as a pruned vocabulary has them. Looking for
        # those at every load would slow it.
        pairs = [_merge_pair(merge) for merge in merges]

    idless = sorted({piece for pair in pairs for piece in (*pair, "".join(pair))} - ids.keys())
    stand_ins = dict(enumerate(idless, max(ids.values(), default=0) + 1))
    encode = build(ids | {piece: token for token, piece in stand_ins.items()}, pairs)

    def in_bytes(token: int) -> list[int]:
        return [ids[letter] for letter in stand_ins[token]] if token in stand_ins else [token]

    return lambda text: [part for token in encode(text) for part in in_bytes(token)]


def _merge_pair(merge: str) -> list[str]:
    space = merge.find(" ", 1)
    if not 0 < space < len(merge) - 1:
        raise _damaged("ggml.merges", f"holds {merge!r:.60}, which is not a pair")
    return [merge[:space], merge[space + 1 :]]
