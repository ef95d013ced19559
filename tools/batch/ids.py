"""Makes the ids of output rows. Each says which request the row answers, and what answered it.

    batch_req_v2_<model>_<context>_<options>_<request>      version 2
    batch_req_<settings><request>                           version 1, which is only read

Outputs outlive releases, so every later release must compute the same ids.
"""

import hashlib
import json
import re
from typing import NamedTuple

from .rows import Entry

PREFIX = "batch_req_"
OPENING = b'{"id": "' + PREFIX.encode()  # how every row of an output starts
HEAD_BYTES = 128  # that hold a row's whole id

_VERSION_1 = re.compile(re.escape(OPENING) + rb'([0-9a-f]{8})([0-9a-f]{24})"')
_VERSION_2 = re.compile(re.escape(OPENING) + rb'v2_([0-9a-f]{16})_(\d+)_([0-9a-f]{8})_([0-9a-f]{24})"')


class Stamp(NamedTuple):
    """Holds all that decides an answer, apart from its request."""

    model: str  # a hash of its content, in the weight format that runs
    context: int  # in effect, which a memory budget may have shortened
    options: str  # a hash of the other options that can change an answer

    def row_id(self, entry: Entry) -> str:
        return f"{PREFIX}v2_{self.model}_{self.context}_{self.options}_{request_digest(entry)}"

    def difference(self, now: "Stamp") -> str:
        """Say how `now` differs, in words that follow "the job was begun"."""
        if now.model != self.model:
            return "with another model: its files, --quant or --inputs differ"
        if now.context != self.context:
            return f"with a context of {self.context} tokens, not {now.context} (see -c and --memory-budget)"
        return "with other flags"


class RowId(NamedTuple):
    stamp: Stamp | str  # version 1 has one hash of the model's name and the flags
    request: str


def read_id(head: bytes) -> RowId | None:
    """Return the id with which a line of an output starts, or None if it starts with none."""
    if found := _VERSION_2.match(head):
        return RowId(Stamp(found[1].decode(), int(found[2]), found[3].decode()), found[4].decode())
    if found := _VERSION_1.match(head):
        return RowId(found[1].decode(), found[2].decode())
    return None


def request_digest(entry: Entry) -> str:
    """Hash a request and its place. The wording of a line's fault is left out, so that it may change."""
    return digest([entry.row, entry.line.text.strip(), None])[:24]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
