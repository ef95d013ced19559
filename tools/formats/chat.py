"""Chat templates: a conversation to the ids of a prompt."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...refimpl.errors import Error
from .text import read_text
from .tokenizer import BREAK, Tokenizer
from .tokenizer_folder import named_spellings, read_config
from .tokenizer_gguf import named_tokens, value

MAX_DEPTH = 100  # of nested lists and objects; at the end of Python's stack, even a finalizer would fail

_PRINTED_BREAK = ascii(BREAK)[1:-1]  # what a template makes of BREAK by printing a dict, or ASCII-only JSON


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # the spellings of "bos_token" and the like
    tool_source: str | None = None  # some models have a second template, for conversations with tools

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tokenizer: Tokenizer,
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The prompt's ids. Control tokens come from the template, never from messages or variables."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise Error("messages must be a list of one or more objects, each with a role and content")
        source = (variables.get("tools") is not None and self.tool_source) or self.source

        def escape(text: str) -> str:
            return tokenizer.escape(text).replace(_PRINTED_BREAK, "\\" + BREAK + _PRINTED_BREAK[1:])

        conversation = [_escaped(_message(message, i), escape) for i, message in enumerate(messages)]
        variables = _escaped(variables, escape)
        if "</think>" in source:
            _expose_reasoning(conversation, escape)

        context = {"tools": None, "documents": None, **self.tokens, **variables}
        text = _render(
            source, context | {"messages": conversation, "add_generation_prompt": add_generation_prompt}
        )
        return tokenizer.with_bos(tokenizer.encode_escaped(text.replace(_PRINTED_BREAK, BREAK)))


def template_from_folder(folder: Path) -> ChatTemplate | None:
    config = read_config(folder)
    stated = config.get("chat_template") or []
    try:
        sources = (
            {"default": stated} if isinstance(stated, str) else {t["name"]: t["template"] for t in stated}
        )
    except (KeyError, TypeError):
        sources = {"default": None}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    sources |= {name: read_text(folder / file) for name, file in files.items() if (folder / file).exists()}
    if not all(isinstance(source, str) for source in sources.values()):
        raise Error(f"chat_template in {folder / 'tokenizer_config.json'} is malformed: make it a string")
    if not (source := sources.get("default")):
        return None
    return ChatTemplate(source, named_spellings(config), sources.get("tool_use"))


def template_from_gguf(metadata: Mapping[str, Any]) -> ChatTemplate | None:
    if not (source := value(metadata, "chat_template", str)):
        return None
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    ids = named_tokens(metadata)
    tokens = {
        name: metadata["tokenizer.ggml.tokens"][ids[role]] for role, name in names.items() if role in ids
    }
    return ChatTemplate(source, tokens, value(metadata, "chat_template.tool_use", str))


def _message(message: object, index: int) -> dict[str, Any]:
    """The message in the form that templates expect: its content one string, and no field None."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise Error(
            f'messages[{index}] has no role: give an object such as {{"role": "user", "content": "Hi"}}'
        )
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Error(f"the content of messages[{index}] is not text: give a string or a list of text parts")
    return {key: field for key, field in message.items() if field is not None} | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _escaped(data: Any, escape: Callable[[str], str], depth: int = 0) -> Any:
    """A copy with every string escaped. Only JSON's types pass, since a template can call methods."""
    if depth > MAX_DEPTH:
        raise Error("the messages nest too deeply: flatten them")
    if isinstance(data, str):
        return escape(data)
    if isinstance(data, Mapping):
        return {
            _escaped(key, escape, depth + 1): _escaped(item, escape, depth + 1) for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [_escaped(item, escape, depth + 1) for item in data]
    if data is None or type(data) in (bool, int, float):
        return data
    raise Error(f"a chat template cannot take a value of type {type(data).__name__}: give only JSON's types")


def _expose_reasoning(conversation: list[dict[str, Any]], escape: Callable[[str], str]) -> None:
    """Unescape the tags around the reasoning that opens an answer, so that the template can cut it out."""
    opening, closing = re.escape(escape("<think>")), re.escape(escape("</think>"))
    for message in conversation:
        if message["role"] == "assistant":
            content = message["content"]
            if found := re.match(rf"(\s*{opening})?(.*?){closing}", content, re.DOTALL):
                start = (found[1] or "").replace(BREAK, "")
                message["content"] = f"{start}{found[2]}</think>{content[found.end() :]}"


def _render(source: str, variables: Mapping[str, Any]) -> str:
    from . import jinja_sandbox  # late, since a raw prompt needs no Jinja

    try:
        return jinja_sandbox.render(source, variables)
    except jinja_sandbox.RefusalError as reason:
        raise Error(f"the chat template refuses these messages: {_one_line(reason)}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {_one_line(error)}"
        raise Error(f"the chat template failed ({cause}): check the messages, or give a raw prompt") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error)[:1000].replace(BREAK, "").split())
