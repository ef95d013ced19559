"""The command line: one thin module for each command. Heavy imports wait until a command runs."""

import io
import logging
import os
import sys
from typing import NoReturn

import typer

from ...refimpl.errors import Error
from . import explain, ngram
from .batch import batch
from .bench import bench
from .chat import chat
from .conform import conform
from .diffuse import diffuse
from .generate import generate
from .info import info
from .perplexity import perplexity
from .quantize import quantize
from .serve import serve
from .terminal import printable

app = typer.Typer(
    help="Language models on CPUs, in the exact bits of a readable reference.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in generate, chat, serve, batch, diffuse, perplexity, quantize, bench, conform, info:
    app.command()(command)
app.add_typer(explain.app, name="explain")
app.add_typer(ngram.app, name="ngram")


def main() -> NoReturn:
    logging.basicConfig(format="tritspec: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe gets all of the text. A terminal gets what its encoding can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="tritspec", standalone_mode=False)
        sys.stdout.flush()
    except Error as error:
        _fail(str(error), 1)
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", 2)
    except MemoryError:
        _fail("out of memory: use a smaller model, or --quant q4_0", 1)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if not isinstance(error, BrokenPipeError):
            _fail(f"{error.filename or 'cannot write the output'}: {error.strerror}", 1)
        status = 1
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"tritspec: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(status)
