"""Gives errors the shape that Anthropic's clients expect."""

from ..errors import ApiError
from ..parsing import Json
from ..prompts import TOO_LONG

_OWN_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}  # the rest are OpenAI's


def anthropic_error(error: ApiError) -> Json:
    kind = _OWN_TYPES.get(error.status, error.body["error"]["type"])
    message = str(error)
    if error.code == TOO_LONG:  # agents shorten their history when they see these words
        message = f"prompt is too long. {message}"
    elif error.param and error.param not in message:  # this shape has no field for it
        message = f"{error.param}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
