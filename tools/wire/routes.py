"""Hands a request's body to the API that its route belongs to."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..engine.engine import Engine
from ..engine.params import SamplingParams
from .anthropic.errors import anthropic_error
from .anthropic.request import prepare_message
from .completions.request import prepare_chat, prepare_completion
from .errors import ApiError
from .infill.request import prepare_infill
from .output.call import Call
from .parsing import Json
from .query import Service
from .responses.request import prepare_response
from .sampling import with_llama_cpp_spellings

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
INFILL = "/infill"


class Route(NamedTuple):
    prepare: Callable[[Service, object], Call]
    max_tokens: int | None = None
    temperature: float = 1.0


ROUTES = {
    CHAT: Route(prepare_chat),
    COMPLETIONS: Route(prepare_completion, max_tokens=16),
    RESPONSES: Route(prepare_response),
    MESSAGES: Route(prepare_message),
    INFILL: Route(prepare_infill, temperature=0.0),  # editors send none, and want the likeliest code
}


def server_defaults(engine: Engine, url: str, flags: Mapping[str, Any]) -> SamplingParams:
    """Return the route's defaults, with the model's values over them, and the server's flags over those."""
    route = ROUTES[url]
    own = {"max_tokens": route.max_tokens, "temperature": route.temperature}
    values: dict[str, Any] = {**own, **engine.files.generation.sampling, **with_llama_cpp_spellings(flags)}
    return SamplingParams(**values)


def prepare(
    engine: Engine,
    url: str,
    body: object,
    model: str,
    defaults: SamplingParams | None = None,
    *,
    thinking: bool | None = None,
    client: object = None,
) -> Call:
    """Check and tokenize a request, and compile its grammar. `Service` explains the arguments."""
    if url not in ROUTES:
        raise ApiError(f"there is no {url!r:.60}: use one of {', '.join(ROUTES)}", 404, "url")
    service = Service(engine, model, defaults or server_defaults(engine, url, {}), thinking, client)
    return ROUTES[url].prepare(service, body)


def error_body(url: str, error: ApiError) -> Json:
    """Return the error in the shape that the route's clients read."""
    return anthropic_error(error) if url.startswith(MESSAGES) else error.body
