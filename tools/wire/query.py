"""Defines the one request that every API translates to, and makes the engine's requests from it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from ..engine.request import Request
from ..engine.scheduling.origin import LOCAL, Origin
from .bodies import GenerationBody
from .constraints import asked_constraint
from .errors import ApiError, blaming
from .parsing import Json
from .prompts import EncodedPrompt, check_room, prediction_ids
from .sampling import sampling_params
from .unsupported import refuse_the_rest, without_idle_sampling

MAX_ECHOED_LOGPROBS = 1 << 22  # of one call, which holds them all in memory until it ends


@dataclass(frozen=True)
class Service:
    """Holds what the server or a batch job adds to a request's body."""

    engine: Engine
    model: str  # its name in the response
    defaults: SamplingParams  # for the fields that the body leaves out
    thinking: bool | None  # for a chat that does not say; None leaves it to the template
    client: object  # any JSON value that identifies a client; None shares this process's own caches


@dataclass(frozen=True)
class Query:
    """Asks for `fields.samples` outputs of each prompt."""

    prompts: Sequence[EncodedPrompt]
    source: str  # the field that the prompts came from
    fields: GenerationBody
    rest: Json  # the body's other fields, which must ask for nothing


def engine_requests(service: Service, query: Query) -> list[Request]:
    """Check the query, and return a request for each sample of each prompt."""
    engine = service.engine
    fields = query.fields
    constraint = asked_constraint(fields)
    params = sampling_params(engine, fields, constraint, service.defaults)
    prediction = prediction_ids(engine, fields.prediction)
    _check_prompts(engine, query, params)
    refuse_the_rest(without_idle_sampling(query.rest, params, fields.samples, engine.context))

    renamed = {constraint.kind: constraint.param} if constraint and constraint.kind else {}
    origin = _origin(fields, service.client)
    with blaming(query.source, renamed):
        return [
            engine.request(
                prompt.ids,
                params,
                prediction,
                sample_index=sample,
                score_prompt=prompt.echo is not None and params.logprobs is not None,
                reply=prompt.reply,
                origin=origin,
            )
            for prompt in query.prompts
            for sample in range(fields.samples)
        ]


def _origin(fields: GenerationBody, client: object) -> Origin:
    if client is None:
        return LOCAL
    if not fields.cache_prompt:
        return Origin(scope=object(), private=True)
    # The engine keeps a scope after its call ends, so it gets a digest and not a key or a long string.
    names = json.dumps([client, fields.scope_names], sort_keys=True)
    return Origin(scope=hashlib.sha256(names.encode()).digest())


def _check_prompts(engine: Engine, query: Query, params: SamplingParams) -> None:
    longest = max(len(prompt.ids) for prompt in query.prompts)
    check_room(engine, longest, query.source, needs_room=params.max_tokens != 0)
    cut = query.fields.truncate_prompt_tokens
    if cut is not None and 0 <= cut < longest:
        message = f"truncate_prompt_tokens is {cut}, and a prompt has {longest} tokens, but none is ever cut"
        raise ApiError(f"{message}: shorten it", param="truncate_prompt_tokens", code="unsupported_parameter")
    echoed = sum(len(prompt.ids) for prompt in query.prompts if prompt.echo is not None)
    scores = 0 if params.logprobs is None else echoed * query.fields.samples * (params.logprobs + 1)
    if scores > MAX_ECHOED_LOGPROBS:
        message = f"echo would give {scores:,} log probabilities, and the most is {MAX_ECHOED_LOGPROBS:,}"
        raise ApiError(f"{message}: send fewer prompts at once, or lower n or logprobs", param="echo")
