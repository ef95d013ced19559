"""The tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness looks for."""

from collections import Counter

from ..engine.engine import Engine
from ..wire import ApiError, Json
from ..wire.errors import blaming
from ..wire.fields import Fields
from ..wire.unsupported import refuse_the_rest

MAX_LENGTH = 1_000_000  # characters or ids. It may pass the context: clients tokenize a text to cut it up.
MAX_TEXT = 8 << 20  # bytes that /detokenize gives, since one token can be hundreds


def tokenize(engine: Engine, body: Json) -> Json:
    fields = Fields(body)
    name = "content" if "content" in fields.left else "prompt"  # llama.cpp's, whose default is no BOS
    text = fields.typed(name, str)
    with_bos = fields.typed("add_special_tokens", bool, fields.typed("add_special", bool, name == "prompt"))
    parse_special = fields.typed("parse_special", bool, True)
    refuse_the_rest(fields)
    _check_length(name, len(text))
    with blaming(name):
        tokens = engine.files.tokenizer.encode(text, add_special=with_bos, parse_special=parse_special)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.context}


def detokenize(engine: Engine, body: Json) -> Json:
    fields = Fields(body)
    tokens = fields.typed("tokens", list)
    skip_special = fields.typed("skip_special_tokens", bool, False)
    refuse_the_rest(fields)
    _check_length("tokens", len(tokens))
    with blaming("tokens"):
        tokens = engine.prompts.checked(tokens)
    tokenizer = engine.files.tokenizer
    size = sum(len(tokenizer.token_bytes(token)) * count for token, count in Counter(tokens).items())
    if size > MAX_TEXT:
        raise ApiError(f"the text would be larger than {MAX_TEXT >> 20} MiB: split the tokens", 413, "tokens")
    text = tokenizer.decode(tokens, special=not skip_special)
    return {"prompt": text, "content": text}


def tokenizer_info(engine: Engine) -> Json:
    files = engine.files
    template = files.chat_template
    tokenizer = files.tokenizer
    # Only a template comes with the names of the special tokens.
    known = {"bos_token": tokenizer.bos, "eos_token": min(files.end_tokens, default=None), "pad_token": None}
    spellings = {name: None if token is None else tokenizer.decode([token]) for name, token in known.items()}
    return {
        **spellings,
        **(template.tokens if template else {}),
        "chat_template": (template and template.source) or None,
        "model_max_length": engine.context,
    }


def _check_length(name: str, length: int) -> None:
    if length > MAX_LENGTH:
        raise ApiError(f"{name} has a length of {length}, and the most is {MAX_LENGTH}: split it", 413, name)
