"""Checks a caller's messages and template variables, and copies them as plain data for a template."""

from collections.abc import Callable, Iterable, Mapping, Set, Sized
from itertools import groupby, takewhile
from typing import Any, TypeGuard

from ....refimpl.errors import Error
from ..tokenizers.pieces import TextTooLong
from ..tokenizers.tokenizer import require_unicode

MAX_CHARACTERS = 2**24  # in the text for one context: about four million tokens of prose
MAX_VALUES = 2**20  # strings, numbers, lists and objects in a conversation and its variables
MAX_DEPTH = 100  # of nested lists and objects; at the end of Python's stack, even a finalizer would fail

Message = dict[str, Any]


def require_prompt_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise TextTooLong(f"over {MAX_CHARACTERS:,} characters")


def as_python(value: Any) -> Any:
    """The Python value of a scalar of NumPy, Arrow or PyTorch. Anything else is returned as it is."""
    if hasattr(value, "as_py"):
        # An Arrow list gives its array, which has a length before it is copied.
        is_list = hasattr(value.type, "list_size") or hasattr(value.type, "value_field")
        return value.values if is_list else value.as_py()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def is_sequence(value: object) -> TypeGuard[Iterable[Any]]:
    """Whether iterating gives the items that the value stands for, in their order.

    A text gives characters, a mapping its keys and a table its column names.
    """
    unfit = isinstance(value, str | bytes | bytearray | Mapping | Set) or hasattr(value, "columns")
    return isinstance(value, Iterable) and not unfit


class JsonCopier:
    """Copies values into JSON's types, within limits on their total size.

    No other type may reach a template, which can call the methods of what it is given.
    """

    def __init__(self) -> None:
        self.strings: list[str] = []
        self.characters = 0
        self._values = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise TextTooLong(f"over {MAX_VALUES:,} values in its messages and variables")
        if depth > MAX_DEPTH:
            raise Error("the messages nest too deeply: flatten them")
        if not isinstance(value, str):
            value = as_python(value)
        if isinstance(value, str):
            self.characters += len(value)
            require_prompt_size(self.characters)
            self.strings.append(str.__str__(require_unicode(value)))  # of a subclass too, such as an enum
            return self.strings[-1]
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping):
            return {self._key(key): self.copy(item, depth + 1) for key, item in value.items()}
        if is_sequence(value) and isinstance(value, Sized):
            return [self.copy(item, depth + 1) for item in value]
        raise Error(
            f"a chat template cannot take a value of type {type(value).__name__}: give only JSON's types"
        )

    def _key(self, key: object) -> Any:
        copied = self.copy(key)
        if isinstance(copied, list | dict):
            raise Error(f"a chat template cannot take a key of type {type(key).__name__}: give a string")
        return copied


def read_conversation(messages: object, copier: JsonCopier) -> list[Message]:
    """The messages as templates expect them: content is one string, and no field is null."""
    messages = as_python(messages)
    is_list = is_sequence(messages) and isinstance(messages, Sized)
    given = [copier.copy(message) for message in messages] if is_list else []
    if not given:
        raise Error("messages must be a list of one or more objects, each with a role and content")
    return [_message(message, index) for index, message in enumerate(given)]


def is_continued(last: Message) -> bool:
    """Whether the model goes on with a conversation's last message, and opens no new turn."""
    return last["role"] == "assistant" and "tool_calls" not in last


def joined_user_messages(conversation: list[Message], separator: str = "\n\n") -> list[Message]:
    """Make one message of each run of the user's, since many templates want the roles to alternate."""
    joined = []
    for role, run in groupby(conversation, key=lambda message: message["role"]):
        messages = list(run)
        if role == "user":
            messages = [messages[0] | {"content": separator.join(each["content"] for each in messages)}]
        joined += messages
    return joined


def with_one_system_message(conversation: list[Message], at_start: bool) -> list[Message]:
    """Join the system messages that open a conversation, or without `at_start` keep none.

    The others become the user's text. They stay in place, so that the prefix before them is still reused.
    """
    opening = list(takewhile(lambda message: at_start and message["role"] == "system", conversation))
    system = [opening[0] | {"content": "\n\n".join(each["content"] for each in opening)}] if opening else []
    rest = [
        each | {"role": "user"} if each["role"] == "system" else each for each in conversation[len(opening) :]
    ]
    return system + joined_user_messages(rest)


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with every string changed, keys included."""
    if isinstance(data, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in data.items()}
    if isinstance(data, list):
        return [map_strings(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def _message(message: object, index: int) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise Error(
            f'messages[{index}] has no role: give an object such as {{"role": "user", "content": "Hi"}}'
        )
    fields = {key: field for key, field in message.items() if field is not None}
    if fields.get("tool_calls") == []:  # templates take the key alone for a call
        del fields["tool_calls"]
    if fields["role"] == "developer":  # OpenAI's newer name, which few templates know
        fields["role"] = "system"

    content = fields.get("content")
    if content is None and (fields["role"] == "assistant" or "tool_calls" in fields):
        content = ""
    elif isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Error(f"the content of messages[{index}] is not text: give a string or a list of text parts")
    return fields | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
