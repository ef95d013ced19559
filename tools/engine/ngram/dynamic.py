"""Keeps the file behind a dynamic n-gram cache, which any number of engines and processes may share.

A save adds the sequences that have finished since the last one to whatever the file then holds, under the
file's lock. So each sequence is counted once, whoever else writes. Saves run on a thread of their own.
"""

import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import numpy as np

from ....backends.files import check_writable, locked, writing
from ....backends.ngram_table import COUNT, PAIR_WORDS, Pairs, combine, counted, key_starts, orders, sort_keys
from ....refimpl.errors import Error
from ....refimpl.ngram import MAX_ORDER
from ...formats.ngram.files import CacheFile, write_cache
from ...formats.ngram.native import BLOCK, Stamp

DYNAMIC_LIMIT = 1_000_000  # pairs
LEAST_PAUSE = 3.0  # seconds between two saves in the background
PAUSE_FACTOR = 10  # a pause also lasts this many times the CPU time of the save before it
_POLL = 0.05  # seconds between two looks at whether the program has ended
_BATCH = 2**18  # about how many tokens are counted at once

_NO_PAIRS: Pairs = np.empty((0, PAIR_WORDS), np.int32)
_log = logging.getLogger("tritspec")


class DynamicFile:
    """Adds counts to the file. One thread at a time may call `learn`, `save_soon` and `save`."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path = path
        self.writable = True
        self._stamp = stamp
        self._llama_cpp = False
        self._forget()
        _files.add(self)

    def _forget(self) -> None:
        """Start with nothing to save. A forked child does so, because its parent saves what is queued."""
        self._sequences: deque[Sequence[int]] = deque()
        self._unsaved = _NO_PAIRS  # counted, and not yet written
        self._saving = threading.Lock()
        self._starting = threading.Lock()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None
        self._next_save = 0.0
        self._last_failure = ""

    def load(self) -> list[Pairs]:
        """Return the file's pairs, once this process's counts are in it, and find if it is writable."""
        for other in list(_files):
            if other is not self and os.path.realpath(other.path) == os.path.realpath(self.path):
                # On this thread, Ctrl-C could cut the save short and lose or double its counts.
                saver = threading.Thread(target=other.save_or_warn)
                with suppress(RuntimeError):  # no thread can start
                    saver.start()
                    saver.join()
        blocks = self._read()
        try:
            check_writable(self.path)
        except Error:
            if not os.path.exists(self.path):
                raise Error(
                    f"cannot create {self.path}: name a file in a folder that exists and is writable"
                ) from None
            self.only_read("its folder is not writable", "move it")
        return blocks

    def only_read(self, cause: str, remedy: str) -> None:
        """Stop saving to the file, and tell the user why."""
        if self.writable:
            _log.warning("%s is only read, because %s: to keep new counts, %s", self.path, cause, remedy)
        self.writable = False

    def learn(self, tokens: Sequence[int]) -> None:
        """Queue a finished sequence for the next save."""
        if self.writable:
            self._sequences.append(tokens)

    def save_soon(self) -> None:
        """Have the queued sequences saved in the background, once the pause after the last save is over."""
        with self._starting:
            if self._sequences and self._thread is None:
                self._hurry.clear()
                # Python waits for a thread that is no daemon, also in a child of multiprocessing, where
                # atexit does not run.
                thread = threading.Thread(target=self._save_until_idle, name="tritspec-ngram", daemon=False)
                with suppress(RuntimeError):  # no thread can start, so a later call or the exit saves
                    thread.start()
                    self._thread = thread

    def save(self) -> None:
        """Return once all that was learnt is on disk. After an Error, the next save tries again."""
        try:
            self._save()
        finally:
            self._hurry.set()

    def save_or_warn(self) -> None:
        """Save for a caller whose work is worth more than the cache."""
        try:
            self._save()
        except Error as reason:
            if str(reason) != self._last_failure:
                _log.warning("%s", reason)
            self._last_failure = str(reason)

    def _save_until_idle(self) -> None:
        try:
            while self._sequences:
                while time.monotonic() < self._next_save and threading.main_thread().is_alive():
                    if self._hurry.wait(_POLL):
                        self._hurry.clear()
                        break
                self.save_or_warn()
        finally:
            with self._starting:
                self._thread = None
        self.save_soon()  # a sequence may have come since the last look

    def _save(self) -> None:
        with self._saving:
            start = time.thread_time()  # which leaves out the wait for the lock
            self._count_sequences()
            if not len(self._unsaved):
                return
            try:
                with writing(self.path), locked(self.path):
                    self._add_to_file()
            finally:
                work = time.thread_time() - start
                self._next_save = time.monotonic() + max(LEAST_PAUSE, PAUSE_FACTOR * work)

    def _count_sequences(self) -> None:
        """Move the sequences that are queued so far into the unsaved pairs."""
        blocks: list[Pairs] = []
        tokens = 0
        for left in reversed(range(len(self._sequences))):
            sequence = self._sequences.popleft()
            blocks += [counted(sequence, order) for order in range(1, MAX_ORDER + 1)]
            tokens += len(sequence)
            if tokens >= _BATCH or not left:
                pairs = np.concatenate(blocks)
                known = (pairs[:, :COUNT] < self._stamp.vocabulary).all(
                    axis=1
                )  # a model can emit padding ids
                self._unsaved = combine(np.concatenate([self._unsaved, pairs[known]]))
                blocks.clear()
                tokens = 0

    def _add_to_file(self) -> None:
        try:
            stored = np.concatenate([_NO_PAIRS, *self._read()])
            if self.writable:
                pairs = merged_within(stored, self._unsaved, DYNAMIC_LIMIT)
                # Some NumPy calls keep the GIL, so each gets little to do.
                blocks = np.split(pairs, key_starts(pairs)[BLOCK::BLOCK])
                write_cache(self.path, blocks, self._stamp, self._llama_cpp, private=True)
        except Error:
            self._unsaved = merged_within(_NO_PAIRS, self._unsaved, DYNAMIC_LIMIT)  # failures may go on
            raise
        self._unsaved = _NO_PAIRS
        self._last_failure = ""

    def _read(self) -> list[Pairs]:
        if not os.path.exists(self.path):
            return []
        file = CacheFile(self.path, self._stamp)
        self._llama_cpp = file.llama_cpp
        blocks = list(file.blocks())
        size = sum(map(len, blocks))
        if size > DYNAMIC_LIMIT:
            self.only_read(f"its {size:,} pairs are over the limit of {DYNAMIC_LIMIT:,}", "name another file")
        elif not (self.path.stat().st_mode & 0o200 and os.access(self.path, os.W_OK)):
            self.only_read("it is read-only", "make it writable")
        return blocks


def merged_within(old: Pairs, new: Pairs, limit: int) -> Pairs:
    """Add up two sets of pairs, and drop the rarest until `limit` are left (spec NGRAM-8)."""
    pairs = combine(np.concatenate([old, new]))
    if len(pairs) <= limit:
        return pairs
    is_new = np.zeros(len(pairs), bool)
    is_new[np.searchsorted(sort_keys(pairs), sort_keys(new))] = True
    rarest_first = np.lexsort((-orders(pairs), is_new, pairs[:, COUNT]))
    return np.delete(pairs, rarest_first[: len(pairs) - limit], axis=0)


_files: WeakSet[DynamicFile] = WeakSet()


@atexit.register
def _save_all() -> None:
    for file in list(_files):
        file.save_or_warn()


def _forget_all() -> None:
    for file in _files:
        file._forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_all)
