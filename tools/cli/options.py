"""The flags that several commands share, in llama.cpp's spelling."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..formats import DEFAULT_MODEL

__all__ = ["DEFAULT_MODEL"]

_MODEL, _DRAFTS = "Model", "Speculation (it never changes the output)"

Model = Annotated[
    str, Option("-m", "--model", help="A hub name, a folder or a .gguf file.", rich_help_panel=_MODEL)
]
Quant = Annotated[
    str | None,
    Option(
        help="What dense weights become: q8_0 (the default for safetensors), q4_0, fairy2i or none.",
        rich_help_panel=_MODEL,
    ),
]
Inputs = Annotated[
    str,
    Option(
        help="int8, or float to only add and subtract them (ternary and complex weights).",
        rich_help_panel=_MODEL,
    ),
]
Backend = Annotated[
    str | None, Option(help="`tritspec info` lists them. By default, the fastest.", rich_help_panel=_MODEL)
]
Threads = Annotated[
    int | None,
    Option("-t", "--threads", help="By default, one for each usable core.", rich_help_panel=_MODEL),
]
Context = Annotated[
    int | None,
    Option(
        "-c",
        "--ctx-size",
        "--context",
        help="In tokens. By default, the model's own.",
        rich_help_panel=_MODEL,
    ),
]
MemoryBudget = Annotated[
    str | None,
    Option(help="Such as 600MB. Weights that do not fit are streamed from disk.", rich_help_panel=_MODEL),
]

Draft = Annotated[str, Option(help="auto, none, ngram, adapld or model.", rich_help_panel=_DRAFTS)]
DraftModel = Annotated[
    str | None,
    Option("-md", "--draft-model", help="A small model with the same tokenizer.", rich_help_panel=_DRAFTS),
]
NgramStatic = Annotated[
    Path | None,
    Option(
        "-lcs", "--ngram-static", "--lookup-cache-static", help="From `ngram build`.", rich_help_panel=_DRAFTS
    ),
]
NgramDynamic = Annotated[
    Path | None,
    Option(
        "-lcd",
        "--ngram-dynamic",
        "--lookup-cache-dynamic",
        help="A file that keeps the n-grams of your prompts and answers.",
        rich_help_panel=_DRAFTS,
    ),
]

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output, whatever it holds.")]


def sampling(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Sampling")


Temperature = Annotated[float, sampling("--temp", "--temperature", help="0 is greedy.")]
TopK = Annotated[int, sampling(help="0 keeps every token.")]
TopP = Annotated[float, sampling(help="1 keeps every token.")]
MinP = Annotated[float, sampling(help="0 keeps every token.")]
Seed = Annotated[int, sampling("-s", "--seed", help="-1 for a new one each time.")]
