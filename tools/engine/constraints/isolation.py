"""Checks a large grammar in a process of its own, where it can be stopped and can crash alone.

llguidance limits its work, but not its recursion: a chain of a few thousand references overflows the stack.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ...formats.field_error import FieldError
from .parts import Grammar, Part, grammars_of

MAX_CHARACTERS = 2**21  # of a request's constraint and tools' parameters together
MAX_SECONDS = 5
SMALL = 2000  # characters, which are too few for a deep chain, and not worth the start of a process
_STACK_BYTES = 2**20  # no more than any thread that will compile the grammar again


def checked_grammars(parts: Sequence[Part]) -> list[Grammar]:
    """Do as `grammars_of` does, within the limits on size and time."""
    if not parts:
        return []
    size = sum(len(part.text) for part in parts)
    largest = max(parts, key=lambda part: len(part.text))
    try:
        if size <= MAX_CHARACTERS:
            return grammars_of(parts, MAX_SECONDS) if size <= SMALL else _from_a_child(parts)
        cause = f"there are {size:,} characters to compile, and the most is {MAX_CHARACTERS:,}"
    except (TimeoutError, subprocess.TimeoutExpired):
        cause = f"compiling takes over {MAX_SECONDS} seconds"
    except ChildProcessError:
        cause = "rules or references nest too deeply to compile"
    raise FieldError(
        f"{cause}: simplify {'the tools' if largest.field == 'tools' else largest.place}", largest.field
    )


def _from_a_child(parts: Sequence[Part]) -> list[Grammar]:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps(parts).encode(),
        capture_output=True,
        timeout=MAX_SECONDS,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )
    if child.returncode == 1:  # an exception, where a crash has a signal's or the system's number
        raise RuntimeError(
            f"the process that checks grammars failed: {child.stderr.decode(errors='replace')}"
        )
    if child.returncode:
        raise ChildProcessError
    answer = json.loads(child.stdout)
    if "error" in answer:
        raise FieldError(answer["error"], answer["field"])
    return list(answer["grammars"])


def _answer() -> None:
    parts = [Part(*fields) for fields in json.load(sys.stdin)]
    threading.stack_size(_STACK_BYTES)
    try:
        json.dump({"grammars": ThreadPoolExecutor(1).submit(grammars_of, parts).result()}, sys.stdout)
    except FieldError as error:
        json.dump({"error": str(error), "field": error.field}, sys.stdout)


if __name__ == "__main__":
    _answer()
