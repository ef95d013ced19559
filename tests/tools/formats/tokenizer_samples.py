"""A tiny byte-level vocabulary, as GGUF metadata and as a folder. A byte's id is its value."""

import json

_INVISIBLE = [*range(33), *range(127, 161), 173]
BYTES = [chr(256 + _INVISIBLE.index(byte)) if byte in _INVISIBLE else chr(byte) for byte in range(256)]
MERGES = ["h i", "Ġ hi", "1 2", "12 3", "123 4"]
PLAIN = [*BYTES, *(merge.replace(" ", "") for merge in MERGES), "whole"]
CONTROL = ["<|begin|>", "<|stop|>", "<|im_start|>", "<|im_end|>"]
SHOWN = ["<think>", "</think>", "\t\t"]
HI, SPACE_HI, N12, N123, N1234, WHOLE, BOS, EOS, IM_START, IM_END, THINK, END_THINK, TABS = range(256, 269)


def metadata(**changes):
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": PLAIN + CONTROL + SHOWN,
        "token_type": [1] * len(PLAIN) + [3] * len(CONTROL) + [4] * len(SHOWN),
        "merges": MERGES,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (values | changes).items() if value is not None}


def added_token(token, spelling, special, **flags):
    defaults = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"id": token, "content": spelling, "special": special} | defaults | flags


def write_folder(folder, config=None, **changes):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    file = {
        "version": "1.0",
        "added_tokens": [added_token(i, s, s in CONTROL) for i, s in enumerate(CONTROL + SHOWN, BOS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {s: i for i, s in enumerate(PLAIN)}, "merges": MERGES},
    }
    named = {"bos_token": "<|begin|>", "eos_token": "<|stop|>"}
    (folder / "tokenizer.json").write_text(json.dumps(file | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps(named | (config or {})))
    return folder
