"""tritspec generate"""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...refimpl.errors import Error
from ..engine.results import Chunk, Completion
from ..formats.text import read_standard_input, read_text
from . import options
from .flags import ModelFlags, SamplingFlags, grouped
from .terminal import ProgressBars, print_json, printable

COLOURS = {"prediction": 31, "lookup": 32, "ngram": 33, "adapld": 34, "recycled": 35, "model": 36}


@grouped
def generate(
    prompt: Annotated[
        str | None, Argument(help="With no prompt and no file, standard input is read.")
    ] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", help="Text that follows the prompt, or is it.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="The system message.")] = None,
    prediction: Annotated[
        Path | None, Option(help="Text that you expect, such as the file being edited. It only adds speed.")
    ] = None,
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour each token by its drafter.")] = False,
    json: options.Json = False,
    *,
    sampling: SamplingFlags,
    loading: ModelFlags,
) -> None:
    """Answer a prompt, streaming the text as it comes."""
    params = sampling.params()
    if raw and system is not None:
        raise Error("a system prompt needs the chat template: drop --raw or --system-prompt")
    text, expected = prompt_text(prompt, file), read_text(prediction) if prediction else None
    if not raw and not text.strip():
        raise Error('the prompt is empty: try tritspec generate "Why is the sky blue?"')
    messages = [
        *([] if system is None else [{"role": "system", "content": system}]),
        {"role": "user", "content": text},
    ]

    with ProgressBars() as progress:
        llm = loading.load(progress)
        as_chat = not raw and (llm.has_chat_template or system is not None)
        completion = _consume(llm.stream(messages if as_chat else text, params, expected), json, show_drafts)

    stats = completion.stats
    if json:
        rates = {"prefill_rate": stats.prefill_rate, "decode_rate": stats.decode_rate}
        result = {
            "text": completion.text,
            "tokens": completion.tokens,
            "finish_reason": completion.finish_reason,
        }
        print_json({**result, "stats": asdict(stats) | rates})
        return
    if show_drafts:
        print("drafted by:", *(_coloured(source, source) for source in COLOURS), file=sys.stderr)
    print(_closing_line(completion), file=sys.stderr)


def prompt_text(prompt: str | None, file: Path | None) -> str:
    """As in llama.cpp, a file's last line end is not part of the prompt."""
    if prompt == "-" or (prompt is None and file is None and not sys.stdin.isatty()):
        prompt = read_standard_input().rstrip("\n")
    return "\n\n".join(filter(None, [prompt, read_text(file).rstrip("\n") if file else None]))


def _consume(chunks: Iterable[Chunk], quiet: bool, show_drafts: bool) -> Completion:
    on_terminal, completion = sys.stdout.isatty(), None
    try:
        for chunk in chunks:
            completion = chunk.completion
            if not quiet:
                text = printable(chunk.text) if on_terminal else chunk.text
                print(_coloured(text, chunk.source) if show_drafts else text, end="", flush=True)
    finally:
        if not quiet and (completion or on_terminal):
            print(flush=True)
    assert completion
    return completion


def _coloured(text: str, source: str | None) -> str:
    return f"\x1b[{COLOURS[source]}m{text}\x1b[0m" if source and text else text


def _closing_line(completion: Completion) -> str:
    stats = completion.stats
    line = f"prompt: {stats.prompt_tokens} tokens, {stats.prefill_rate:.1f} tok/s"
    line += f" | output: {stats.generated_tokens} tokens, {stats.decode_rate:.1f} tok/s"
    if stats.drafted:
        line += f" | drafts: {stats.accepted} of {stats.drafted} accepted"
    return line + (" | stopped by -n or the context" if completion.finish_reason == "length" else "")
