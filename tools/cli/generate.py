"""tritspec generate"""

import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ...refimpl.errors import Error
from ..engine.results import Chunk, Completion
from ..formats.text import read_standard_input, read_text
from . import options
from .terminal import ProgressBars, print_json, printable

COLOURS = {"prediction": 31, "lookup": 32, "ngram": 33, "adapld": 34, "recycled": 35, "model": 36}


def _sampling(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling")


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
    max_tokens: Annotated[int, _sampling("-n", "--n-predict", "--max-tokens", help="-1 for no limit.")] = 256,
    temperature: Annotated[float, _sampling("--temp", "--temperature", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, _sampling(help="0 keeps every token.")] = 0,
    top_p: Annotated[float, _sampling(help="1 keeps every token.")] = 1.0,
    min_p: Annotated[float, _sampling(help="0 keeps every token.")] = 0.0,
    seed: Annotated[int, _sampling("-s", "--seed", help="-1 for a new one each time.")] = -1,
    stop: Annotated[
        list[str] | None, _sampling("-r", "--stop", help="Stop before this text. Repeatable.")
    ] = None,
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Go on past end tokens.")] = False,
    repeat_penalty: Annotated[float, _sampling(help="Divides the logits of tokens seen so far.")] = 1.0,
    presence_penalty: Annotated[float, _sampling(help="Charged once to each token in the output.")] = 0.0,
    frequency_penalty: Annotated[float, _sampling(help="Charged for each use in the output.")] = 0.0,
    model: options.Model = options.DEFAULT_MODEL,
    quant: options.Quant = None,
    inputs: options.Inputs = "int8",
    backend: options.Backend = None,
    threads: options.Threads = None,
    context: options.Context = None,
    draft: options.Draft = "auto",
    draft_model: options.DraftModel = None,
    ngram_static: options.NgramStatic = None,
    ngram_dynamic: options.NgramDynamic = None,
) -> None:
    """Answer a prompt, streaming the text as it comes."""
    from ..engine.llm import LLM
    from ..engine.params import SamplingParams

    params = SamplingParams(
        max_tokens=None if max_tokens == -1 else max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=None if seed == -1 else seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
        repetition_penalty=repeat_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    if raw and system is not None:
        raise Error("a system prompt needs the chat template: drop --raw or --system-prompt")
    text, expected = _prompt_text(prompt, file), read_text(prediction) if prediction else None
    if not raw and not text.strip():
        raise Error('the prompt is empty: try tritspec generate "Why is the sky blue?"')
    messages = [
        *([] if system is None else [{"role": "system", "content": system}]),
        {"role": "user", "content": text},
    ]

    with ProgressBars() as progress:
        drafting = draft, draft_model, ngram_static, ngram_dynamic
        llm = LLM(model, quant, inputs, backend, threads, context or None, *drafting, progress=progress)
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


def _prompt_text(prompt: str | None, file: Path | None) -> str:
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
