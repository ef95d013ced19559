"""Answers the tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness looks for."""

from collections import Counter
from typing import Annotated, Any

from ..engine.engine import Engine
from ..wire import ApiError, Json
from ..wire.errors import blaming
from ..wire.schema import Body, Switch, Text, expects, read_body
from ..wire.unsupported import refuse_the_rest

MAX_LENGTH = 1_000_000  # characters or ids. It may pass the context: clients tokenize a text to cut it up.
MAX_TEXT = 8 << 20  # bytes that /detokenize gives, since one token can be hundreds


class _TokenizeBody(Body):
    add_special_tokens: Switch | None = None
    parse_special: Switch = True


class _VllmTokenizeBody(_TokenizeBody):
    prompt: Text
    add_special: Switch = True


class _LlamaCppTokenizeBody(_TokenizeBody):
    content: Text
    add_special: Switch = False


class _DetokenizeBody(Body):
    tokens: Annotated[list[Any], expects("a list")]  # `Prompts.checked` names the id that is wrong
    skip_special_tokens: Switch = False


_TOKENIZE_BODIES: dict[str, type[_VllmTokenizeBody | _LlamaCppTokenizeBody]] = {
    "prompt": _VllmTokenizeBody,
    "content": _LlamaCppTokenizeBody,
}


def tokenize(engine: Engine, body: Json) -> Json:
    name = "prompt" if body.get("content") is None else "content"
    fields, rest = read_body(_TOKENIZE_BODIES[name], body)
    refuse_the_rest(rest)
    text = getattr(fields, name)
    with_bos = fields.add_special if fields.add_special_tokens is None else fields.add_special_tokens
    _check_length(name, len(text))
    with blaming(name):
        tokens = engine.files.tokenizer.encode(text, add_special=with_bos, parse_special=fields.parse_special)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.context}


def detokenize(engine: Engine, body: Json) -> Json:
    fields, rest = read_body(_DetokenizeBody, body)
    refuse_the_rest(rest)
    _check_length("tokens", len(fields.tokens))
    with blaming("tokens"):
        tokens = engine.prompts.checked(fields.tokens)
    tokenizer = engine.files.tokenizer
    size = sum(len(tokenizer.token_bytes(token)) * count for token, count in Counter(tokens).items())
    if size > MAX_TEXT:
        raise ApiError(f"the text would be larger than {MAX_TEXT >> 20} MiB: split the tokens", 413, "tokens")
    text = tokenizer.decode(tokens, special=not fields.skip_special_tokens)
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
