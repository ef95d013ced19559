"""From a request's body to the engine's requests."""

import json
from dataclasses import replace
from typing import Any

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from .call import Call
from .choices import ChatChoice, Choice, TextChoice
from .errors import ApiError, blaming
from .fields import Fields
from .sampling import sampling_params

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 256  # of one call: its prompts times `n`
MAX_TOP_LOGPROBS = 20

_DEFAULTS = {CHAT: SamplingParams(None, temperature=1.0), COMPLETIONS: SamplingParams(16, temperature=1.0)}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_VARIABLES = ("self", "messages", "tokenizer", "add_generation_prompt", "tools")


def prepare(
    engine: Engine, url: str, body: object, model: str, defaults: SamplingParams | None = None
) -> Call:
    """`model` is the name in the response. `defaults` stand in for absent fields, in place of OpenAI's."""
    if url not in (CHAT, COMPLETIONS):
        raise ApiError(f"there is no {url!r:.60}: use {CHAT} or {COMPLETIONS}", 404, "url")
    fields = Fields(body)
    params = sampling_params(fields, defaults or _DEFAULTS[url], engine.prompts)
    samples, stream = fields.whole("n", 1, MAX_CHOICES) or 1, fields.typed("stream", bool, False)
    usage = Fields(fields.typed("stream_options", dict, {})).typed("include_usage", bool, False)
    prediction = _prediction(engine, fields.take("prediction"))

    if url == CHAT:
        source, echo, params = "messages", False, replace(params, logprobs=_chat_logprobs(fields))
        messages, variables = fields.typed(source, list), fields.typed("chat_template_kwargs", dict, {})
        fields.refuse_the_rest()
        prompts = [_chat_ids(engine, messages, variables)]
    else:
        source, echo = "prompt", fields.typed("echo", bool, False)
        params = replace(params, logprobs=fields.whole("logprobs", 0, MAX_TOP_LOGPROBS))
        given = _each_prompt(fields.required(source), samples)
        fields.refuse_the_rest()
        prompts = [_prompt_ids(engine, prompt) for prompt in given]

    choices: list[Choice] = []
    tokenizer, scored = engine.files.tokenizer, echo and params.logprobs is not None
    for ids in prompts:
        _check_room(engine, len(ids), source, needs_room=params.max_tokens != 0)
        for sample in range(samples):
            with blaming(source):
                request = engine.request(ids, params, prediction, stream=sample, score_prompt=scored)
            kind = ChatChoice if url == CHAT else TextChoice
            choices.append(kind(request, len(choices), tokenizer, echo))
    return Call(choices, samples, model, stream, usage)


def _chat_logprobs(fields: Fields) -> int | None:
    wanted, top = fields.typed("logprobs", bool, False), fields.whole("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not wanted:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return (top or 0) if wanted else None


def _chat_ids(engine: Engine, messages: list[Any], variables: dict[str, Any]) -> list[int]:
    if engine.files.chat_template is None:
        raise ApiError(f"this model has no chat template: send a prompt to {COMPLETIONS}", param="messages")
    if taken := [name for name in _NOT_VARIABLES if name in variables]:
        raise ApiError(f"chat_template_kwargs cannot set {taken[0]}", param="chat_template_kwargs")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ApiError(f"messages[{index}] needs a role: one of {', '.join(_ROLES)}", param="messages")
    _check_text(engine, json.dumps([messages, variables], ensure_ascii=False), "messages")
    # Templates know OpenAI's developer by its older name.
    renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    with blaming("messages"):
        return engine.prompts.chat_ids(renamed, **variables)


def _each_prompt(prompt: object, samples: int) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if isinstance(prompt, list) and several else [prompt]
    if len(prompts) * samples > MAX_CHOICES:
        raise ApiError(
            f"{len(prompts)} prompts with n = {samples} make more than {MAX_CHOICES} choices: send fewer",
            param="prompt",
        )
    return prompts


def _prompt_ids(engine: Engine, prompt: object) -> list[int]:
    if isinstance(prompt, str):
        _check_text(engine, prompt, "prompt")
    elif isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        _check_room(engine, len(prompt), "prompt")
    else:
        raise ApiError("prompt must be a string, a list of token ids, or a list of either", param="prompt")
    with blaming("prompt"):
        ids = engine.prompts.ids(prompt)
    _check_room(engine, len(ids), "prompt")
    return ids


def _prediction(engine: Engine, prediction: object) -> list[int] | None:
    match prediction:
        case None:
            return None
        case {"type": "content", "content": content} if (text := _text_of(content)) is not None:
            _check_text(engine, text, "prediction")
            with blaming("prediction"):
                ids = engine.prompts.prediction_ids(text)
            _check_room(engine, len(ids), "prediction")
            return ids
    raise ApiError('prediction must be {"type": "content", "content": TEXT}', param="prediction")


def _text_of(content: object) -> str | None:
    """A string, or OpenAI's list of text parts, joined."""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        texts = [part for part in parts if isinstance(part, str)]
        return "".join(texts) if len(texts) == len(parts) else None
    return content if isinstance(content, str) else None


def _check_text(engine: Engine, text: str, param: str) -> None:
    if engine.prompts.far_too_long(text):
        raise _too_long(engine, param, "several times that")


def _check_room(engine: Engine, tokens: int, param: str, needs_room: bool = False) -> None:
    if tokens > engine.context:
        raise _too_long(engine, param, str(tokens))
    if tokens == engine.context and needs_room:
        raise _too_long(engine, param, "all of them")


def _too_long(engine: Engine, param: str, taken: str) -> ApiError:
    """Proxies such as LiteLLM know this error by its first words."""
    message = f"This model's maximum context length is {engine.context} tokens, and {param!r} takes {taken}"
    return ApiError(f"{message}: shorten it", param=param, code="context_length_exceeded")
