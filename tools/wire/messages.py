"""Read a chat's messages, and the fields that steer its template."""

from typing import Any

from ..engine.engine import Engine
from ..formats.templates.chat import ChatTemplate
from .errors import ApiError
from .fields import Fields, Json
from .prompts import EncodedPrompt, fitting

MAX_MESSAGES = 10_000

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_VARIABLES = ("messages", "add_generation_prompt", "tools")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's variable, and DeepSeek's


def chat_prompt(engine: Engine, fields: Fields) -> EncodedPrompt:
    messages = fields.typed("messages", list)
    template = engine.files.chat_template
    if template is None:
        raise ApiError("this model has no chat template: send a prompt to /v1/completions", param="messages")
    _check_messages(messages)
    continued, opened = _ending(fields, messages)
    fields.typed("add_special_tokens", bool, False)  # a chat has one BOS either way

    thinking = _thinking_variables(fields)
    variables = thinking | _template_variables(engine, template, fields)
    with fitting(engine, "messages"):
        ids = engine.prompts.chat_ids(messages, add_generation_prompt=continued or opened, **variables)
    if opened and thinking and not variables["enable_thinking"]:
        ids = _with_thinking_closed(engine, ids)
    return EncodedPrompt(ids, opens_reply=opened)


def _ending(fields: Fields, messages: list[Json]) -> tuple[bool, bool]:
    """Whether the prompt continues the last message, and whether it opens a reply.

    The last message decides. vLLM's two fields may repeat that, or ask for neither.
    """
    last = messages[-1] if messages else {}
    open_ended = last.get("role") == "assistant" and not last.get("tool_calls")
    implied = open_ended and "add_generation_prompt" not in fields.left
    continued = fields.typed("continue_final_message", bool, implied)
    opened = fields.typed("add_generation_prompt", bool, not continued)
    if (continued and not open_ended) or (opened and open_ended):
        message = "a last message from the assistant is continued, and any other is answered"
        remedy = "leave out add_generation_prompt and continue_final_message"
        raise ApiError(f"{message}: {remedy}", param="messages", code="unsupported_parameter")
    return continued, opened


def _check_messages(messages: list[Any]) -> None:
    if len(messages) > MAX_MESSAGES:
        message = f"there are {len(messages):,} messages, and the most is {MAX_MESSAGES:,}"
        raise ApiError(f"{message}, so the prompt is too long: leave out the oldest", param="messages")
    for index, given in enumerate(messages):
        if not isinstance(given, dict) or given.get("role") not in _ROLES:
            raise ApiError(f"messages[{index}] needs a role: one of {', '.join(_ROLES)}", param="messages")


def _template_variables(engine: Engine, template: ChatTemplate, fields: Fields) -> Json:
    """Read `chat_template_kwargs`. Its values stay text, so none can change a control token."""
    param = "chat_template_kwargs"
    variables = fields.typed(param, dict, {})
    if taken := [name for name in _NOT_VARIABLES if name in variables]:
        raise ApiError(f"{param} cannot set {taken[0]}: leave it out", param=param)
    for name, own in template.tokens.items():
        value = variables.get(name)
        if value == own:
            del variables[name]
        elif isinstance(value, str) and engine.files.tokenizer.added_token(value) is not None:
            raise ApiError(
                f"{param} cannot change {name} to another control token: leave it out", param=param
            )
    return variables


def _thinking_variables(fields: Fields) -> Json:
    """Translate OpenAI's `reasoning_effort`, Ollama's `think` and Qwen's `enable_thinking`."""
    variables: Json = {}
    if (effort := fields.take("reasoning_effort")) is not None:
        if effort not in _EFFORTS:
            message = f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {effort!r:.60}"
            raise ApiError(message, param="reasoning_effort")
        variables = {"reasoning_effort": effort} | dict.fromkeys(_THINKING_SWITCHES, effort != "none")
    for name in "think", "enable_thinking":
        if name in fields.left:
            variables |= dict.fromkeys(_THINKING_SWITCHES, fields.typed(name, bool))
    return variables


def _with_thinking_closed(engine: Engine, ids: list[int]) -> list[int]:
    """Close the reasoning that a template with no switch opens for every reply."""
    tokenizer = engine.files.tokenizer
    ending = tokenizer.decode(ids[-16:])
    if not ending.rstrip().endswith("<think>"):
        return ids
    return ids + tokenizer.encode("</think>\n\n", add_special=False)
