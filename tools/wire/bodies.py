"""Declares the fields that every API takes. Those that are not an API's own are extensions of it.

`SamplingParams` checks the ranges of the sampling values, for Python's callers too.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from .errors import ApiError
from .parsing import Json
from .schema import Body, ListOf, Number, Object, Switch, Text, Whole, expects

MAX_CHOICES = 256  # of one call: its prompts times `n`
MAX_MESSAGES = 10_000

Samples = Annotated[int, Field(ge=1, le=MAX_CHOICES), expects(f"a whole number, from 1 to {MAX_CHOICES}")]
Truncation = Annotated[int, Field(ge=-1), expects("a whole number, -1 or more")]
Stops = Annotated[str | ListOf[str | None], expects("a string or a list of strings")]
StopTokens = Annotated[ListOf[int | None], expects("a list of token ids")]
Biases = Annotated[Object | list[Any], expects("an object of token ids and numbers, or a list of pairs")]
Schema = Annotated[Object | bool | str, expects("a JSON schema")]
Texts = Annotated[ListOf[str], expects("a list of strings")]
Objects = Annotated[ListOf[Object], expects("a list of objects")]
ToolChoice = Annotated[str | Object, expects("a string or an object")]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Effort = Annotated[_Effort, expects(f"one of {', '.join(get_args(_Effort))}")]


def _check_count(messages: Any, field: ValidationInfo) -> Any:
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        cause = f"there are {len(messages):,} messages, and the most is {MAX_MESSAGES:,}"
        raise ApiError(f"{cause}, so the prompt is too long: leave out the oldest", param=field.field_name)
    return messages


FEW_ENOUGH = AfterValidator(_check_count)
Messages = Annotated[list[Any], expects("a list"), FEW_ENOUGH]


def _text_of(part: object) -> object:
    return part.get("text") if isinstance(part, dict) else None


# A model for each of half a million parts would hold the GIL for seconds.
PartText = Annotated[str, BeforeValidator(_text_of)]


class Prediction(Body):
    type: Literal["content"]
    content: str | ListOf[PartText]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(self.content)


class GenerationBody(Body):
    VERBATIM = frozenset({"json_schema", "schema", "guided_json", "json"})

    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    n_predict: Whole | None = None
    min_tokens: Whole | None = None
    temperature: Number | None = None
    top_k: Whole | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    seed: Whole | None = None
    stop: Stops | None = None
    stop_token_ids: StopTokens | None = None
    ignore_eos: Switch | None = None
    repeat_penalty: Number | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    logit_bias: Biases | None = None

    response_format: Object | None = None
    json_schema: Schema | None = None
    grammar: Text | None = None
    guided_json: Schema | None = None
    guided_regex: Text | None = None
    guided_grammar: Text | None = None
    guided_choice: Texts | None = None
    structured_outputs: Object = Field(default_factory=dict)

    stream: Switch = False
    prediction: Annotated[Prediction, expects('{"type": "content", "content": TEXT}')] | None = None
    truncate_prompt_tokens: Truncation | None = None

    # These choose which caches the call shares. Any JSON value can name a scope.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None
    cache_prompt: Switch = True

    @property
    def samples(self) -> int:
        return 1

    @property
    def likeliest(self) -> int | None:
        """Return the `logprobs` of `SamplingParams`."""
        return None

    @property
    def formats(self) -> Mapping[str, Json | None]:
        """Return the objects that may state the answer's format, by their place in the body."""
        return {"response_format": self.response_format}

    @property
    def scope_names(self) -> list[Any]:
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]


class SampledBody(GenerationBody):
    """Adds the number of samples, for the APIs whose responses can hold several."""

    n: Samples | None = None
    n_cmpl: Samples | None = None  # llama.cpp's name

    @property
    def samples(self) -> int:
        return self.n or self.n_cmpl or 1
