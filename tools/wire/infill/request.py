"""Translates the body of a request to fill in the text between a prefix and a suffix."""

from typing import Annotated

from pydantic import Field

from ...engine.infill import CannotInfill, Snippet, infill_ids
from ..bodies import Objects, SampledBody, Texts
from ..errors import ApiError
from ..parsing import Json
from ..prompts import EncodedPrompt, fitting
from ..query import Query, Service, engine_requests
from ..schema import Number, Text, Whole, expects, read_body
from .response import InfillCall
from .suggestion import Suggestion

MAX_RESPONSE_FIELDS = 64


class InfillBody(SampledBody):
    input_prefix: Text
    input_suffix: Text
    prompt: Text = ""  # the cursor's line so far, which goes on from the prefix
    input_extra: Objects = Field(default_factory=list)
    n_indent: Whole = 0
    t_max_predict_ms: Number = 0
    response_fields: Annotated[
        list[str],
        Field(max_length=MAX_RESPONSE_FIELDS, fail_fast=True),
        expects(f"a list of at most {MAX_RESPONSE_FIELDS} strings"),
    ] = Field(default_factory=list)
    samplers: Texts | None = None  # ignored, since editors always name llama.cpp's own `infill` sampler


def prepare_infill(service: Service, body: object) -> InfillCall:
    fields, rest = read_body(InfillBody, body)
    snippets = [_snippet(extra, index) for index, extra in enumerate(fields.input_extra)]
    with fitting(service.engine, "input_prefix"):
        try:
            ids = infill_ids(
                service.engine, fields.input_prefix + fields.prompt, fields.input_suffix, snippets
            )
        except CannotInfill as error:
            raise ApiError(str(error), 501, code="not_supported") from None

    # Editors ask for no tokens to have a prompt read ahead of time, but the engine reads only to write.
    warms = fields.n_predict == 0
    asked = fields.model_copy(update={"n_predict": 1}) if warms else fields
    requests = engine_requests(service, Query([EncodedPrompt(ids)], "input_prefix", asked, rest))
    seconds = fields.t_max_predict_ms / 1000
    suggestions = [Suggestion(request, fields.n_indent, seconds, hidden=warms) for request in requests]
    return InfillCall(suggestions, fields.stream, service.model, fields.response_fields)


def _snippet(extra: Json, index: int) -> Snippet:
    match {"filename": "tmp"} | extra:
        case {"filename": str(name), "text": str(text)}:
            return Snippet(name, text)
    raise ApiError(
        f"input_extra[{index}] needs a text, and may have a filename: both strings", param="input_extra"
    )
