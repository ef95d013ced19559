"""`tritspec chat` holds a conversation in the terminal."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ....refimpl.errors import Error
from ...formats.lines import read_lines
from ..answer_flags import AnswerFlags
from ..flags import ModelFlags, SamplingFlags, grouped
from ..prompt_input import PromptReader
from ..reasoning import ReasoningPrinter
from ..terminal import ProgressBars, printable

if TYPE_CHECKING:
    from ...engine.conversation import Conversation
    from ...engine.request import Request

HELP = """\
Enter sends, and Alt-Enter starts a new line. Up and Ctrl-R find earlier messages.
Ctrl-C  stop the answer
/undo   take back the last message and its answer
/clear  start again, with the same system prompt
/exit   quit, as Ctrl-D does"""
_COMMAND = re.compile(r"/([a-z]+|\?)")  # a whole message, so that "/etc/hosts is what?" is a question


@grouped
def chat(
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="The system message.")] = None,
    system_file: Annotated[
        Path | None, Option("-sysf", "--system-prompt-file", help="A file that holds it.")
    ] = None,
    *,
    answer: AnswerFlags,
    sampling: SamplingFlags,
    loading: ModelFlags,
) -> None:
    """Talk with a model. From a pipe or a file, each line is a message."""
    from ...engine.conversation import Conversation

    if system_file and system is not None:
        raise Error("there are two system prompts: drop --system-prompt or --system-prompt-file")
    params = sampling.params(**answer.constraint())
    if system_file:
        system = PromptReader().read(system_file).rstrip("\n")
    with ProgressBars() as bars, ExitStack() as stack:
        llm = loading.load(bars)
        if not llm.has_chat_template:
            raise Error(f"{loading.model} has no chat template: use an instruct model, or `generate --raw`")
        session = _Session(Conversation(llm, params, system, answer.think), bars)
        if not sys.stdin.isatty():
            session.run(_piped_messages(), forgiving=False)
            return
        from ..editor import typed_messages

        # For the whole session, so that a press which comes just as an answer ends does not quit.
        # While the editor runs, Ctrl-C is a key and not a signal.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, session.stop_answer))
        _note("Ctrl-C stops an answer, Ctrl-D quits, and /help lists the rest.")
        session.run(typed_messages(), forgiving=True)


class _Session:
    def __init__(self, conversation: "Conversation", bars: ProgressBars) -> None:
        self._engine = conversation.engine
        self._conversation = conversation
        self._bars = bars
        self._request: Request | None = None

    def stop_answer(self, *_: object) -> None:
        if self._request:
            self._request.cancel()

    def run(self, messages: Iterator[str], forgiving: bool) -> None:
        for message in messages:
            try:
                command = _COMMAND.fullmatch(message.strip())
                match command[1] if command else None:
                    case None:
                        self._answer(message)
                    case "exit" | "quit" | "bye":
                        return
                    case "help" | "?":
                        _note(HELP)
                    case "undo":
                        self._conversation.undo()
                        _note(f"turns left: {len(self._conversation.turns)}")
                    case "clear":
                        self._conversation.clear()
                        _note("the conversation is empty")
                    case _:
                        raise Error(f"there is no command {message.strip():.40}: /help lists them")
            except Error as error:
                if not forgiving:
                    raise
                _note(f"tritspec: {error}")

    def _answer(self, question: str) -> None:
        request, forgets = self._conversation.ask(question)
        self._request = request
        on_terminal = sys.stdout.isatty()
        answer = reasoning = ""
        printer = ReasoningPrinter()
        if forgets:
            _note(f"the context is full, so the model forgets the oldest turns ({forgets}): -c raises it")
        try:
            for chunk in self._engine.chunks(request):
                answer += chunk.text
                reasoning += chunk.reasoning
                printer.show(chunk)
                print(printable(chunk.text) if on_terminal else chunk.text, end="", flush=True)
        finally:
            self._bars.clear()
            print(flush=True)
        self._conversation.record(request, answer, reasoning)
        _note(
            _closing_line(request, self._engine.context, begun=bool(answer or reasoning)) + "\n" * on_terminal
        )


def _closing_line(request: "Request", context: int, begun: bool) -> str:
    if not begun and not request.completion:
        return "stopped before the answer began: the message is not kept"
    stats = request.stats
    line = f"read: {stats.prompt_tokens - stats.cached_tokens} tokens, {stats.prefill_rate:.1f} tok/s"
    line += f" | output: {stats.generated_tokens} tokens, {stats.decode_rate:.1f} tok/s"
    line += f" | context: {len(request.tokens)} of {context}"
    if not request.completion:
        return f"{line} | stopped"
    limit = "the context" if len(request.tokens) == context else "-n"
    if request.completion.stop_string:
        limit = "--stop"
    return line + (f" | stopped by {limit}" if request.completion.finish_reason == "length" else "")


def _piped_messages() -> Iterator[str]:
    with open(sys.stdin.fileno(), "rb", closefd=False) as file:
        for line in read_lines(file):
            if line.fault:
                raise Error(f"line {line.number} of standard input: {line.fault}")
            yield line.text


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
