"""The fields that chat and plain completions share."""

import math
from dataclasses import replace
from typing import Any

from ..engine.params import SamplingParams
from ..engine.prompts import Prompts
from .errors import ApiError, blaming
from .fields import Fields, Json

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024  # each token is checked against them, in the step that everyone shares

# From the name on the wire to that in SamplingParams. Of two names for one thing, the later wins.
_PARAMS = {
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "seed": "seed",
    "stop": "stop",
    "ignore_eos": "ignore_eos",
    "repeat_penalty": "repetition_penalty",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "logit_bias": "logit_bias",
}


def sampling_params(fields: Fields, defaults: SamplingParams, prompts: Prompts) -> SamplingParams:
    params = defaults
    for name, field in _PARAMS.items():
        if (value := fields.take(name)) is not None:
            with blaming(name):
                params = replace(params, **{field: _translated(field, value, prompts)})
    if len(params.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in params.stop):
        raise ApiError(
            f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters each", param="stop"
        )
    return params


def _translated(field: str, value: Any, prompts: Prompts) -> Any:
    match field, value:
        case "max_tokens", -1:  # llama.cpp's and vLLM's ways to say "no limit"
            return None
        case "top_k", -1:
            return 0
        case "stop", str() | list():
            return [stop for stop in ([value] if isinstance(value, str) else value) if stop != ""]
        case "stop", _:
            raise ApiError(f"stop must be a string or a list of strings, not {value!r:.60}", param=field)
        case "ignore_eos", _ if not isinstance(value, bool):
            raise ApiError(f"ignore_eos must be true or false, not {value!r:.60}", param=field)
        case "logit_bias", dict():
            return _logit_bias(value, prompts)
    return value


def _logit_bias(biases: Json, prompts: Prompts) -> dict[int, Any]:
    """OpenAI's -100 means a ban, which no finite amount is at a high temperature."""
    try:
        tokens = prompts.checked(map(int, biases))
    except ValueError:
        raise ApiError("the keys of logit_bias must be token ids", param="logit_bias") from None
    amounts = (-math.inf if amount == -100 else amount for amount in biases.values())
    return dict(zip(tokens, amounts, strict=True))
