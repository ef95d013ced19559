"""Turn a request's body into the engine's requests."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..engine.scheduling.origin import LOCAL, Origin
from .call import Call
from .choices import ChatChoice, Choice, Spellings, TextChoice
from .errors import ApiError, blaming
from .fields import Fields
from .messages import chat_prompt
from .prompts import MAX_CHOICES, EncodedPrompt, check_room, plain_prompts, prediction_ids
from .sampling import sampling_params, with_llama_cpp_spellings
from .unsupported import drop_idle_sampling, refuse_the_rest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_TOP_LOGPROBS = 20
MAX_ECHOED_LOGPROBS = 1 << 22  # of one call, which holds them all in memory until it ends

_OPENAI_MAX_TOKENS = {CHAT: None, COMPLETIONS: 16}
_SCOPE_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


def server_defaults(engine: Engine, url: str, flags: Mapping[str, Any]) -> SamplingParams:
    """OpenAI's defaults, with the model's own values over them, and the server's flags over those."""
    openai = {"max_tokens": _OPENAI_MAX_TOKENS[url], "temperature": 1.0}
    values: dict[str, Any] = {**openai, **engine.files.generation.sampling, **with_llama_cpp_spellings(flags)}
    return SamplingParams(**values)


def prepare(
    engine: Engine,
    url: str,
    body: object,
    model: str,
    defaults: SamplingParams | None = None,
    *,
    client: object = None,
) -> Call:
    """Check and tokenize a request. `model` is the name in the response.

    `defaults` stand in for absent fields, in place of `server_defaults`. `client` is any JSON value that
    identifies a client of the server. Without one, the call shares the caches of this process's own calls.
    """
    if url not in (CHAT, COMPLETIONS):
        raise ApiError(f"there is no {url!r:.60}: use {CHAT} or {COMPLETIONS}", 404, "url")
    fields = Fields(body)
    origin = _origin(fields, client)
    logprobs = _chat_logprobs(fields) if url == CHAT else _plain_logprobs(fields)
    defaults = replace(defaults or server_defaults(engine, url, {}), logprobs=logprobs)
    params = sampling_params(engine, fields, defaults)
    alias = fields.whole("n_cmpl", 1, MAX_CHOICES)  # llama.cpp's name
    samples = fields.whole("n", 1, MAX_CHOICES) or alias or 1
    drop_idle_sampling(fields, params, samples, engine.context)
    stream = fields.typed("stream", bool, False)
    usage = Fields(fields.typed("stream_options", dict, {})).typed("include_usage", bool, False)
    prediction = prediction_ids(engine, fields.take("prediction"))

    source = "messages" if url == CHAT else "prompt"
    prompts = [chat_prompt(engine, fields)] if url == CHAT else plain_prompts(engine, fields, samples)
    _check_prompts(engine, fields, prompts, source, params, samples)
    refuse_the_rest(fields)

    choices: list[Choice] = []
    kind = ChatChoice if url == CHAT else TextChoice
    spellings = Spellings(engine.files.tokenizer)
    for prompt in prompts:
        for sample in range(samples):
            with blaming(source):
                request = engine.request(
                    prompt.ids,
                    params,
                    prediction,
                    stream=sample,
                    score_prompt=prompt.echo is not None and logprobs is not None,
                    reply=prompt.opens_reply,
                    origin=origin,
                )
            choices.append(kind(request, len(choices), spellings, prompt.echo))
    return Call(choices, samples, model, stream, usage)


def _origin(fields: Fields, client: object) -> Origin:
    names = [fields.take(name) for name in _SCOPE_FIELDS]
    shares = fields.typed("cache_prompt", bool, True)
    if client is None:
        return LOCAL
    if not shares:
        return Origin(scope=object(), private=True)
    # The engine keeps a scope after its call ends, so it gets a digest and not a key or a long string.
    return Origin(scope=hashlib.sha256(json.dumps([client, names], sort_keys=True).encode()).digest())


def _chat_logprobs(fields: Fields) -> int | None:
    wanted = fields.typed("logprobs", bool, False) if fields.left.get("logprobs") else fields.take("logprobs")
    top = fields.whole("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not wanted:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return (top or 0) if wanted else None


def _plain_logprobs(fields: Fields) -> int | None:
    if fields.left.get("logprobs") is False:  # from clients that build one body for both routes
        fields.take("logprobs")
    return fields.whole("logprobs", 0, MAX_TOP_LOGPROBS)


def _check_prompts(
    engine: Engine,
    fields: Fields,
    prompts: list[EncodedPrompt],
    source: str,
    params: SamplingParams,
    samples: int,
) -> None:
    longest = max(len(prompt.ids) for prompt in prompts)
    check_room(engine, longest, source, needs_room=params.max_tokens != 0)
    cut = fields.whole("truncate_prompt_tokens", -1)
    if cut is not None and 0 <= cut < longest:
        message = f"truncate_prompt_tokens is {cut}, and a prompt has {longest} tokens, but none is ever cut"
        raise ApiError(f"{message}: shorten it", param="truncate_prompt_tokens", code="unsupported_parameter")
    echoed = sum(len(prompt.ids) for prompt in prompts if prompt.echo is not None) * samples
    scores = 0 if params.logprobs is None else echoed * (params.logprobs + 1)
    if scores > MAX_ECHOED_LOGPROBS:
        message = f"echo would give {scores:,} log probabilities, and the most is {MAX_ECHOED_LOGPROBS:,}"
        raise ApiError(f"{message}: send fewer prompts at once, or lower n or logprobs", param="echo")
