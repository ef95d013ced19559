"""`tritspec explain` shows the reference at work on a small input."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer, echo

from ....refimpl.errors import Error
from ..options import Force

if TYPE_CHECKING:
    from ...explain.picture import Picture

app = Typer(help="Watch the reference work on your own input, or on an example. It needs no model.")

NEGATIVE_NUMBERS = {"ignore_unknown_options": True}  # or -1 would be taken for a flag

Svg = Annotated[Path | None, Option("--svg", metavar="FILE", help="Save the picture too.")]
Drafts = Annotated[list[str] | None, Argument(help="Guesses at what follows the prompt, each in quotes.")]
Prompt = Annotated[str | None, Option("-p", "--prompt", help="The words so far.")]
Truth = Annotated[str | None, Option(help="What the model would write next. By default, your last draft.")]
Text = Annotated[list[str] | None, Argument(help="The words so far: 200 at most.")]


@app.callback(invoke_without_command=True)
def list_topics(context: Context) -> None:
    if context.invoked_subcommand is None:
        echo(context.get_help())


@app.command(context_settings=NEGATIVE_NUMBERS)
def packing(
    weights: Annotated[list[str] | None, Argument(help="Up to 16 numbers.")] = None,
    x: Annotated[str | None, Option("-x", help='One input for each weight. By default, "1 2 3 ...".')] = None,
    svg: Svg = None,
    force: Force = False,
) -> None:
    """Weights as trits, the bits of their word, and a dot product by masks."""
    from ...explain.packing import explain

    _show(explain(_joined(weights), x), svg, force)


@app.command(context_settings=NEGATIVE_NUMBERS)
def widely_linear(
    matrix: Annotated[
        list[str] | None, Argument(help='Such as "1 -2; 2 1", with even sides up to 8.')
    ] = None,
    stages: Annotated[int, Option(help="Each costs one bit a weight.")] = 4,
    svg: Svg = None,
    force: Force = False,
) -> None:
    """A real matrix as complex phases, and the error that each stage leaves."""
    from ...explain.widely_linear import explain

    _show(explain(_joined(matrix), stages), svg, force)


@app.command()
def tree(
    drafts: Drafts = None, prompt: Prompt = None, truth: Truth = None, svg: Svg = None, force: Force = False
) -> None:
    """A draft tree, its attention mask and the accepted path."""
    from ...explain.tree import explain

    _show(explain(drafts or (), prompt, truth), svg, force)


@app.command()
def kv(
    drafts: Drafts = None, prompt: Prompt = None, truth: Truth = None, svg: Svg = None, force: Force = False
) -> None:
    """The key/value cache before and after a commit."""
    from ...explain.kv import explain

    _show(explain(drafts or (), prompt, truth), svg, force)


@app.command()
def ngram(
    text: Text = None,
    dynamic: Annotated[str | None, Option(help="The words of earlier requests.")] = None,
    static: Annotated[str | None, Option(help="The words of a corpus.")] = None,
    limit: Annotated[int, Option("-n", help="The most tokens to draft.")] = 4,
    svg: Svg = None,
    force: Force = False,
) -> None:
    """An n-gram draft, with each threshold as it passes or fails."""
    from ...explain.ngram import explain

    _show(explain(_joined(text), dynamic, static, limit), svg, force)


@app.command()
def adapld(
    text: Text = None,
    threshold: Annotated[float, Option(help="The cosine that makes two words alike.")] = 0.5,
    svg: Svg = None,
    force: Force = False,
) -> None:
    """AdaPLD's anchor, its copy and its branches."""
    from ...explain.adapld import explain

    _show(explain(_joined(text), threshold), svg, force)


@app.command()
def diffusion(
    text: Annotated[list[str] | None, Argument(help="The words to find: 9 at most.")] = None,
    threshold: Annotated[float, Option(help="The probability that fills a mask.")] = 0.5,
    block: Annotated[int, Option(help="The length of a block.")] = 3,
    svg: Svg = None,
    force: Force = False,
) -> None:
    """Masks as they resolve, with drafts in later blocks and revisions."""
    from ...explain.diffusion import explain

    _show(explain(_joined(text), threshold, block), svg, force)


def _joined(arguments: list[str] | None) -> str | None:
    return " ".join(arguments) if arguments else None


def _show(picture: "Picture", svg: Path | None, force: bool) -> None:
    if svg:
        _save(picture.svg(), svg, force)
    elif force:
        raise Error("--force applies to the file that --svg names: add --svg, or leave out --force")
    echo(picture.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")), nl=False)


def _save(drawing: str, path: Path, force: bool) -> None:
    from ....backends.files import check_output, marked, replacing, writing
    from ...explain.picture import STYLESHEET

    check_output(path, "a picture that `explain` drew", marked(STYLESHEET.encode()), force=force)
    with writing(path), replacing(path) as file:
        file.write(drawing.encode())
