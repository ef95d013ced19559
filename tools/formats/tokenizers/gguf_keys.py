"""Reads the `tokenizer.*` keys of a GGUF file, and checks their types."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ....refimpl.errors import Error

T = TypeVar("T")

CODE_ENDS = ("fim_pad", "fim_rep", "fim_sep")  # a code model's padding, next repository and next file


def named_tokens(metadata: Mapping[str, Any]) -> dict[str, int]:
    """Return the ids by role, such as "bos". Some files say "none" with an id outside the vocabulary."""
    size = len(value(metadata, "ggml.tokens", list) or ())
    named = {"unknown": 0, "bos": 1, "eos": 2} if metadata.get("tokenizer.ggml.model") == "llama" else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding", "mask", *CODE_ENDS):
        if (token := value(metadata, f"ggml.{role}_token_id", int)) is not None:
            named[role] = token
    return {role: token for role, token in named.items() if 0 <= token < size}


def value(metadata: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    """Return the value of `tokenizer.<key>`, if there is one."""
    found = metadata.get(f"tokenizer.{key}")
    if found is not None and type(found) is not kind:
        raise damaged(key, f"is of type {type(found).__name__}, not {kind.__name__}")
    return found


def array(
    metadata: Mapping[str, Any], name: str, kinds: set[type], default: list[Any] | None = None
) -> list[Any]:
    """Return the list `tokenizer.ggml.<name>`. One with a default must have an entry for each token."""
    key = f"ggml.{name}"
    found = value(metadata, key, list)
    if found is None:
        if default is None:
            raise damaged(key, "is missing")
        return default
    if wrong := set(map(type, found)) - kinds:
        raise damaged(key, f"holds a value of type {wrong.pop().__name__}")
    if default is None:
        return found
    if len(found) < len(default):
        raise damaged(key, f"has {len(found)} entries for {len(default)} tokens")
    return found[: len(default)]


def damaged(key: str, fault: str) -> Error:
    return Error(f"the GGUF file's tokenizer.{key} {fault}: download or convert the model again")
