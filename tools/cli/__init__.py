"""The command line: one thin module for each command. Heavy imports wait until a command runs."""

import logging
import os
import sys

import typer

from ...refimpl.errors import Error

app = typer.Typer(
    help="Language models on CPUs, in the exact bits of a readable reference.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    app()
