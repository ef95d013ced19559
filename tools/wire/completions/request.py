"""Translates the body of a chat completion or a plain one."""

from typing import Any

from ...engine.engine import Engine
from ...engine.infill import CannotInfill, infill_ids
from ..bodies import MAX_CHOICES
from ..errors import ApiError
from ..prompts import EncodedPrompt, chat_prompt, fitting
from ..query import Query, Service, engine_requests
from ..schema import read_body
from .bodies import ChatBody, CompletionBody, Prompt
from .chat import chat_options
from .choices import ChatChoice, Spellings, TextChoice
from .response import ChoicesCall


def prepare_chat(service: Service, body: object) -> ChoicesCall:
    fields, rest = read_body(ChatBody, body)
    prompt = chat_prompt(service.engine, fields.messages, chat_options(service, fields), "messages")
    requests = engine_requests(service, Query([prompt], "messages", fields, rest))
    spellings = Spellings(service.engine.files.tokenizer)
    choices = [
        ChatChoice(request, index, spellings, fields.return_sources) for index, request in enumerate(requests)
    ]
    return ChoicesCall(choices, fields, service.model)


def prepare_completion(service: Service, body: object) -> ChoicesCall:
    fields, rest = read_body(CompletionBody, body)
    prompts = [_plain_prompt(service.engine, prompt, fields) for prompt in _listed_prompts(fields)]
    requests = engine_requests(service, Query(prompts, "prompt", fields, rest))
    spellings = Spellings(service.engine.files.tokenizer)
    choices = [
        TextChoice(request, index, spellings, prompts[index // fields.samples].echo)
        for index, request in enumerate(requests)
    ]
    return ChoicesCall(choices, fields, service.model)


def _listed_prompts(body: CompletionBody) -> list[Prompt]:
    """Read `prompt`, which is one prompt or a list of them."""
    given: Any = body.prompt
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = given if several else [given]
    if len(prompts) * body.samples > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n = {body.samples} make more than {MAX_CHOICES} choices"
        raise ApiError(f"{message}: send fewer", param="prompt")
    return prompts


def _plain_prompt(engine: Engine, prompt: Prompt, body: CompletionBody) -> EncodedPrompt:
    if body.suffix:
        return _prompt_with_suffix(engine, prompt, body)
    tokenizer = engine.files.tokenizer
    with fitting(engine, "prompt"):
        ids = engine.prompts.ids(prompt)
    if not isinstance(prompt, str):
        return EncodedPrompt(ids, tokenizer.decode(prompt) if body.echo else None)
    if not body.add_special_tokens:
        ids = tokenizer.encode(prompt, add_special=False)
    return EncodedPrompt(ids, prompt if body.echo else None)


def _prompt_with_suffix(engine: Engine, prompt: Prompt, body: CompletionBody) -> EncodedPrompt:
    if body.echo or not isinstance(prompt, str):
        raise ApiError("suffix needs a prompt that is a text, and no echo", param="suffix")
    with fitting(engine, "prompt"):
        try:
            return EncodedPrompt(infill_ids(engine, prompt, body.suffix))
        except CannotInfill as error:
            raise ApiError(str(error), param="suffix", code="unsupported_parameter") from None
