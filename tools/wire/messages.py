"""Read a chat's messages, and the fields that steer its template."""

from ..engine.engine import Engine
from ..engine.prompts import ChatOptions
from ..formats.templates.chat import ChatTemplate
from .bodies import ChatBody
from .errors import ApiError
from .parsing import Json
from .prompts import EncodedPrompt, fitting

_NOT_VARIABLES = ("messages", "add_generation_prompt", "tools")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's variable, and DeepSeek's


def chat_prompt(engine: Engine, body: ChatBody) -> EncodedPrompt:
    template = engine.files.chat_template
    if template is None:
        raise ApiError("this model has no chat template: send a prompt to /v1/completions", param="messages")
    continued, opened = _ending(body)

    thinking = _thinking_variables(body)
    variables = thinking | _template_variables(engine, template, body.chat_template_kwargs)
    with fitting(engine, "messages"):
        options = ChatOptions(template_options=variables, add_generation_prompt=continued or opened)
        ids, reply = engine.prompts.chat(body.messages, options)
    return EncodedPrompt(ids, reply=reply)


def _ending(body: ChatBody) -> tuple[bool, bool]:
    """Tell whether the prompt continues the last message, and whether it opens a reply.

    The last message decides. vLLM's two fields may repeat that, or ask for neither.
    """
    last = body.messages[-1] if body.messages else {}
    open_ended = last.get("role") == "assistant" and not last.get("tool_calls")
    continued = body.continue_final_message
    opened = body.add_generation_prompt
    if continued is None:
        continued = open_ended and opened is None
    if opened is None:
        opened = not continued
    if (continued and not open_ended) or (opened and open_ended):
        message = "a last message from the assistant is continued, and any other is answered"
        remedy = "leave out add_generation_prompt and continue_final_message"
        raise ApiError(f"{message}: {remedy}", param="messages", code="unsupported_parameter")
    return continued, opened


def _template_variables(engine: Engine, template: ChatTemplate, given: Json) -> Json:
    """Read `chat_template_kwargs`. Its values stay text, so none can change a control token."""
    param = "chat_template_kwargs"
    variables = dict(given)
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


def _thinking_variables(body: ChatBody) -> Json:
    """Translate OpenAI's `reasoning_effort`, Ollama's `think` and Qwen's `enable_thinking`."""
    variables: Json = {}
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort} | dict.fromkeys(_THINKING_SWITCHES, effort != "none")
    for switch in body.think, body.enable_thinking:
        if switch is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, switch)
    return variables
