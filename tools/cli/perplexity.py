"""tritspec perplexity"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...refimpl.errors import Error
from ..formats.text import read_text
from . import options
from .terminal import ProgressBars, print_json


def perplexity(
    text: Annotated[Path | None, Argument(help="The text file to score.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="The same, in llama.cpp's spelling.")] = None,
    window: Annotated[int, Option("-c", "--ctx-size", "--context", min=4, help="Tokens in a window.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="Score only this many windows.")] = None,
    json: options.Json = False,
    model: options.Model = options.DEFAULT_MODEL,
    quant: options.Quant = None,
    inputs: options.Inputs = "int8",
    backend: options.Backend = None,
    threads: options.Threads = None,
) -> None:
    """Measure how well a model predicts a text, as llama.cpp does. Lower is better."""
    from ..engine.llm import LLM

    if (path := text or file) is None or (text and file):
        raise Error("name one text file to score: tritspec perplexity FILE")
    content = read_text(path)
    with ProgressBars() as progress:
        llm = LLM(model, quant, inputs, backend, threads, window, draft="none", progress=progress)
        result = llm.perplexity(content, window, chunks)
    if json:
        print_json(result._asdict())
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f}, "
            f"over {result.tokens} tokens in {result.chunks} windows of {window}"
        )
