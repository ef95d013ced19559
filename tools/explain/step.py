"""Runs the speculative step that `tree` and `kv` both draw, with a text in place of the model."""

from collections.abc import Sequence

import numpy as np

from ...refimpl.errors import Error
from ...refimpl.kv import KVCache, Place, Row, chain
from ...refimpl.tree import accepted_path, merge
from .reading import Vocabulary, bounded

PROMPT = "the black cat"
DRAFTS = ("sat on the mat", "sat by the door", "ran away")
TRUTH = "sat by the fire"
MAX_SLOTS = 16
MAX_DEPTH = 8


class Step:
    """Commits the prompt but for its last word, which is the root of the drafts' tree."""

    def __init__(self, drafts: Sequence[str], prompt: str | None, truth: str | None) -> None:
        bounded(" ".join(drafts), "the list of drafts")
        if truth is None:
            truth = drafts[-1] if drafts else TRUTH
        self.words = words = Vocabulary()
        *self.prefix, root = words.read(PROMPT if prompt is None else prompt, "--prompt", 1, MAX_SLOTS - 1)
        self.drafts = [tuple(words.read(draft, "a draft", 1, MAX_DEPTH)) for draft in drafts or DRAFTS]
        self.tree = merge(root, self.drafts)
        self.truth = words.read(truth, "--truth")
        if (slots := len(self.prefix) + len(self.tree.tokens)) > MAX_SLOTS:
            raise Error(f"the prompt and the tree take {slots} slots, and {MAX_SLOTS} fit: give fewer words")
        self.path = accepted_path(self.tree, self.choice)

        self.cache = KVCache(MAX_SLOTS)
        self.run(chain(self.prefix))
        self.cache.commit(0, range(len(self.prefix)))

    def choice(self, node: int) -> int | None:
        """Return what the model takes after a node of the accepted path."""
        depth = len(self.tree.paths[node])
        return self.truth[depth] if depth < len(self.truth) else None

    def verify(self) -> list[Place]:
        """Put the tree in the cache, as pending rows."""
        nodes = zip(self.tree.tokens, self.tree.parents, strict=True)
        return self.run([Row(token, parent=parent) for token, parent in nodes])

    def run(self, rows: Sequence[Row]) -> list[Place]:
        """Write each row's token id as its key and value, so that `slots` can tell what the cache holds."""
        places = self.cache.place(rows)
        for row in rows:
            self.cache.write(0, 0, *np.full((2, 1), row.token, np.float32))
        return places

    def slots(self) -> list[str]:
        keys = self.cache.read(0, 0)[0] if self.cache.used(0) else ()
        return [self.words.show(int(key[0])) for key in keys]
