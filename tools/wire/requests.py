"""Turn a request's body into the engine's requests."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..engine.scheduling.origin import LOCAL, Origin
from .bodies import ChatBody, CompletionBody, GenerationBody
from .call import Call
from .choices import ChatChoice, Choice, Spellings, TextChoice
from .errors import ApiError, blaming
from .messages import chat_prompt
from .prompts import EncodedPrompt, check_room, plain_prompts, prediction_ids
from .sampling import sampling_params, with_llama_cpp_spellings
from .schema import read_body
from .unsupported import refuse_the_rest, without_idle_sampling

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_ECHOED_LOGPROBS = 1 << 22  # of one call, which holds them all in memory until it ends

_OPENAI_MAX_TOKENS = {CHAT: None, COMPLETIONS: 16}
_BODIES: dict[str, type[ChatBody | CompletionBody]] = {CHAT: ChatBody, COMPLETIONS: CompletionBody}


def server_defaults(engine: Engine, url: str, flags: Mapping[str, Any]) -> SamplingParams:
    """Return OpenAI's defaults, with the model's own values over them, and the server's flags over those."""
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
    fields, rest = read_body(_BODIES[url], body)
    defaults = replace(defaults or server_defaults(engine, url, {}), logprobs=_logprobs(fields))
    params = sampling_params(engine, fields, defaults)
    prediction = prediction_ids(engine, fields.prediction)

    kind: type[Choice]
    if isinstance(fields, ChatBody):
        source = "messages"
        kind = ChatChoice
        prompts = [chat_prompt(engine, fields)]
    else:
        source = "prompt"
        kind = TextChoice
        prompts = plain_prompts(engine, fields)
    _check_prompts(engine, fields, prompts, source, params)
    refuse_the_rest(without_idle_sampling(rest, params, fields.samples, engine.context))

    choices: list[Choice] = []
    origin = _origin(fields, client)
    sources = isinstance(fields, ChatBody) and fields.return_sources
    spellings = Spellings(engine.files.tokenizer)
    for prompt in prompts:
        for sample in range(fields.samples):
            with blaming(source):
                request = engine.request(
                    prompt.ids,
                    params,
                    prediction,
                    sample_index=sample,
                    score_prompt=prompt.echo is not None and params.logprobs is not None,
                    reply=prompt.reply,
                    origin=origin,
                )
            choices.append(kind(request, len(choices), spellings, prompt.echo, sources))
    return Call(choices, fields.samples, model, fields.stream, fields.stream_options.include_usage)


def _origin(fields: GenerationBody, client: object) -> Origin:
    if client is None:
        return LOCAL
    if not fields.cache_prompt:
        return Origin(scope=object(), private=True)
    names = [fields.user, fields.safety_identifier, fields.prompt_cache_key, fields.cache_salt]
    # The engine keeps a scope after its call ends, so it gets a digest and not a key or a long string.
    return Origin(scope=hashlib.sha256(json.dumps([client, names], sort_keys=True).encode()).digest())


def _logprobs(fields: ChatBody | CompletionBody) -> int | None:
    """Return the `logprobs` of `SamplingParams`, which a chat gives in two fields."""
    if isinstance(fields, CompletionBody):
        return fields.logprobs
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return fields.top_logprobs if fields.logprobs else None


def _check_prompts(
    engine: Engine,
    fields: GenerationBody,
    prompts: list[EncodedPrompt],
    source: str,
    params: SamplingParams,
) -> None:
    longest = max(len(prompt.ids) for prompt in prompts)
    check_room(engine, longest, source, needs_room=params.max_tokens != 0)
    cut = fields.truncate_prompt_tokens
    if cut is not None and 0 <= cut < longest:
        message = f"truncate_prompt_tokens is {cut}, and a prompt has {longest} tokens, but none is ever cut"
        raise ApiError(f"{message}: shorten it", param="truncate_prompt_tokens", code="unsupported_parameter")
    echoed = sum(len(prompt.ids) for prompt in prompts if prompt.echo is not None) * fields.samples
    scores = 0 if params.logprobs is None else echoed * (params.logprobs + 1)
    if scores > MAX_ECHOED_LOGPROBS:
        message = f"echo would give {scores:,} log probabilities, and the most is {MAX_ECHOED_LOGPROBS:,}"
        raise ApiError(f"{message}: send fewer prompts at once, or lower n or logprobs", param="echo")
