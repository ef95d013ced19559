"""`tritspec perplexity` scores a text."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ....refimpl.errors import Error
from ...formats.text import read_standard_input, read_text
from .. import options
from ..flags import LoadingFlags, grouped
from ..terminal import ProgressBars, print_json


@grouped
def perplexity(
    text: Annotated[Path | None, Argument(help="The text file to score, or - for standard input.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="The same, in llama.cpp's spelling.")] = None,
    window: Annotated[int, Option("-c", "--ctx-size", "--context", min=4, help="Tokens in a window.")] = 512,
    chunks: Annotated[
        int | None, Option(callback=options.none_for(-1), help="Score only this many windows.")
    ] = None,
    json: options.Json = False,
    *,
    loading: LoadingFlags,
) -> None:
    """Measure how well a model predicts a text, as llama.cpp does. Lower is better."""
    from ...engine.llm import LLM

    if (path := text or file) is None or (text and file):
        raise Error("name one text file to score: tritspec perplexity FILE")
    if chunks is not None and chunks < 1:
        raise Error(f"--chunks must be 1 or more, or -1 for all, not {chunks}")
    content = read_standard_input() if path == Path("-") else read_text(path)
    with (
        ProgressBars() as progress,
        LLM(**loading.arguments(), context=window, draft="none", progress=progress) as llm,
    ):
        result = llm.perplexity(content, window, chunks)
    if json:
        print_json(result._asdict())
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f}, over {result.tokens} "
            f"of the text's {result.text_tokens} tokens, in {result.chunks} windows of {window}"
        )
