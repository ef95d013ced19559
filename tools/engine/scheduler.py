"""The one generation loop. Each step gathers rows from every running request, and runs the model once."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...backends.checkpoint import Progress, no_progress
from ...backends.contract import MAX_ROWS, Model, Outputs
from ...refimpl.arithmetic import Floats
from ...refimpl.kv import Row, chain
from ...refimpl.sampling import sample
from ...refimpl.tree import Tree, accepted_path, merge
from .drafting.drafter import Verified
from .drafting.speculator import Speculator
from .sequences import Sequences

PROMPT_ROWS_WHILE_DECODING = 32  # so that a long prompt does not hold up the answers that are flowing


@dataclass
class _Feed:
    """What one sequence puts into a step: some known tokens, and then, if they are its last, a tree."""

    sequence: int
    known: list[int]
    tree: Tree | None
    scored: int = 0  # how many of the known tokens need logits: all or none

    def rows(self) -> list[Row]:
        rows = chain(self.known, self.sequence, logits=self.scored)
        if self.tree:
            nodes = zip(self.tree.tokens, self.tree.parents, strict=True)
            rows += [Row(token, self.sequence, len(self.known) + parent, True) for token, parent in nodes]
        return rows


class Scheduler:
    """Not thread-safe. It may be given only some of a model's sequences, and leaves the others alone."""

    def __init__(
        self,
        model: Model,
        speculator: Speculator,
        sequences: Sequence[int],
        progress: Progress = no_progress,
        sample: Callable[..., int] = sample,
    ) -> None:
        self._sample = sample
        self.model, self.speculator, self._progress = model, speculator, progress
        self._sequences = Sequences(model, speculator, sequences)
        self.waiting, self.running = self._sequences.waiting, self._sequences.running

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def step(self) -> None:
        """Every running request that has read its prompt gains at least one token."""
        start = time.perf_counter()
        try:
            self._sequences.retire()
            self._sequences.admit()
            if not self.running:
                return
            feeds = self._gather()
            rows = [row for feed in feeds for row in feed.rows()]
            planned = time.perf_counter()
            outputs = self.model.step(rows)
            self.speculator.costs.observe(len(rows), time.perf_counter() - planned)
            decoding = {feed.sequence for feed in feeds if self.running[feed.sequence].stats.generated_tokens}
            drafting = planned - start + self._settle(feeds, outputs)
        except BaseException:
            self._sequences.abandon()
            raise

        for sequence, request in self.running.items():
            if sequence in decoding:
                request.stats.decode_seconds += time.perf_counter() - start
                request.stats.decode_steps += 1
                request.stats.draft_seconds += drafting
            else:
                request.stats.prefill_seconds += time.perf_counter() - start
        self._sequences.retire()

    def forget(self) -> None:
        """Drop what finished requests left in the cache."""
        self._sequences.forget()

    def _gather(self) -> list[_Feed]:
        unread = {s: request.tokens[self.model.cache.length(s) :] for s, request in self.running.items()}
        decoding = [sequence for sequence, tokens in unread.items() if len(tokens) == 1]
        reading = {sequence: len(tokens) for sequence, tokens in unread.items() if len(tokens) > 1}
        feeds = []
        for sequence, rows in share_rows(reading, PROMPT_ROWS_WHILE_DECODING if decoding else MAX_ROWS):
            tokens = unread[sequence]
            known, root = (
                (tokens[:rows], None) if rows < len(tokens) else (tokens[:-1], merge(tokens[-1], []))
            )
            feeds.append(_Feed(sequence, known, root, len(known) if self.running[sequence].scoring else 0))
        trees = self.speculator.plan(decoding, other_rows=sum(len(feed.rows()) for feed in feeds))
        return feeds + [_Feed(sequence, [], tree) for sequence, tree in trees.items()]

    def _settle(self, feeds: Sequence[_Feed], outputs: Outputs) -> float:
        """Emit tokens and commit each sequence's path. Returns the seconds that drafters took to catch up."""
        first_row = first_output = 0
        drafting = 0.0
        for feed in feeds:
            request, nodes = self.running[feed.sequence], len(feed.tree.tokens) if feed.tree else 0
            position, before = self.model.cache.length(feed.sequence), len(request.tokens)
            for row in range(feed.scored):
                request.score(position + row, outputs.logits[first_output + row])
            first_output += feed.scored
            own = Outputs(
                outputs.logits[first_output : first_output + nodes],
                outputs.top[first_output : first_output + nodes],
                tuple(states[first_row : first_row + len(feed.known) + nodes] for states in outputs.hidden),
            )
            first_row, first_output = first_row + len(feed.known) + nodes, first_output + nodes

            path = self._verify(feed.sequence, feed.tree, own.logits) if feed.tree else []
            kept = [*range(len(feed.known)), *(len(feed.known) + node for node in path)]
            self.model.cache.commit(feed.sequence, kept)

            start = time.perf_counter()
            step = Verified(position, kept, feed.tree, path, request.tokens[before:], own)
            self.speculator.observe(feed.sequence, step)
            drafting += time.perf_counter() - start
            if feed.known and len(request.prompt) > MAX_ROWS:
                self._progress("Reading the prompt", position + len(kept), len(request.prompt))
        return drafting

    def _verify(self, sequence: int, tree: Tree, logits: Floats) -> list[int]:
        request = self.running[sequence]

        def choose(node: int) -> int | None:
            if not request.done and (token := request.choose(logits[node], self._sample)) is not None:
                drafted = (*tree.paths[node], token) in tree.paths
                source = self.speculator.source(sequence, tree.paths[node], token) if drafted else None
                request.emit(token, logits[node], source)
                request.stats.accepted += drafted
            return None if request.done else request.tokens[-1]

        request.stats.drafted += len(tree.tokens) - 1
        return accepted_path(tree, choose)


def share_rows(unread: Mapping[int, int], budget: int) -> list[tuple[int, int]]:
    """(sequence, rows) for the prompts that a step reads. The oldest gets half, and the shortest the rest.

    So a short prompt does not wait for a long one, and a long one is never starved.
    """
    shares, oldest = dict.fromkeys(unread, 0), [(sequence, budget // 2) for sequence in list(unread)[:1]]
    for sequence, most in [
        *oldest,
        *((sequence, budget) for sequence in sorted(unread, key=unread.__getitem__)),
    ]:
        rows = min(most, budget, unread[sequence] - shares[sequence])
        shares[sequence], budget = shares[sequence] + rows, budget - rows
    return [(sequence, rows) for sequence, rows in shares.items() if rows]
