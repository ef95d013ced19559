"""The one generation loop. Each step gathers rows from every running request, and runs the model once."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.checkpoint import Progress, no_progress
from ...backends.contract import MAX_ROWS, Model, Outputs
from ...refimpl.arithmetic import Floats
from ...refimpl.kv import Row, chain
from ...refimpl.tree import Tree, accepted_path, merge
from .drafting.drafter import Verified
from .drafting.speculator import MAX_DRAFTS, Speculator
from .request import Request

PROMPT_ROWS_WHILE_DECODING = 32  # so that a long prompt does not hold up the answers that are flowing


@dataclass
class _Feed:
    """What one sequence puts into a step: some known tokens, and then, if they are its last, a tree."""

    sequence: int
    known: list[int]
    tree: Tree | None

    def rows(self) -> list[Row]:
        rows = chain(self.known, self.sequence, logits=0)
        if self.tree:
            nodes = zip(self.tree.tokens, self.tree.parents, strict=True)
            rows += [Row(token, self.sequence, len(self.known) + parent, True) for token, parent in nodes]
        return rows


class Scheduler:
    """Not thread-safe. It may be given only some of a model's sequences, and leaves the others alone."""

    def __init__(
        self, model: Model, speculator: Speculator, sequences: Sequence[int], progress: Progress = no_progress
    ) -> None:
        self.model, self.speculator, self._progress = model, speculator, progress
        self._lent = model.plan.context  # slots that are left for a sequence outside the scheduler
        self.waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}
        # Each sequence's cache holds the beginning of these tokens, even after its request has gone.
        self._held: dict[int, list[int]] = {sequence: [] for sequence in sequences}

    @property
    def idle(self) -> bool:
        return not self._running and not self.waiting

    def step(self) -> None:
        """Every running request that has read its prompt gains at least one token."""
        start = time.perf_counter()
        self._retire()
        self._admit()
        if not self._running:
            return
        try:
            feeds = self._gather()
            rows = [row for feed in feeds for row in feed.rows()]
            planned = time.perf_counter()
            outputs = self.model.step(rows)
            self.speculator.costs.observe(len(rows), time.perf_counter() - planned)
            decoding = {
                feed.sequence for feed in feeds if self._running[feed.sequence].stats.generated_tokens
            }
            drafting = planned - start + self._settle(feeds, outputs)
        except BaseException:
            for sequence in self._running:
                self.model.cache.rollback(sequence)
                self.speculator.abandon(sequence)
            raise

        for sequence, request in self._running.items():
            if sequence in decoding:
                request.stats.decode_seconds += time.perf_counter() - start
                request.stats.decode_steps += 1
                request.stats.draft_seconds += drafting
            else:
                request.stats.prefill_seconds += time.perf_counter() - start
        self._retire()

    def forget(self) -> None:
        """Drop what finished requests left in the cache."""
        for sequence in self._held.keys() - self._running.keys():
            self._truncate(sequence, 0)

    def _retire(self) -> None:
        for sequence in [sequence for sequence, request in self._running.items() if request.done]:
            del self._running[sequence]
            self.speculator.finish(sequence)

    def _admit(self) -> None:
        plan, cache = self.model.plan, self.model.cache
        while self.waiting and (
            idle := [sequence for sequence in self._held if sequence not in self._running]
        ):
            request = self.waiting[0]
            if request.done:
                self.waiting.popleft()
                continue
            needs = (
                min(other.limit + MAX_DRAFTS, plan.context) for other in (request, *self._running.values())
            )
            spare = (plan.capacity or plan.sequences * plan.context) - self._lent - sum(needs)
            if spare < 0 and self._running:
                return

            # The last token always runs, because its logits are needed.
            shared = {s: common_length(self._held[s][: cache.length(s)], request.prompt[:-1]) for s in idle}
            sequence = max(idle, key=shared.__getitem__)
            self._truncate(sequence, shared[sequence])
            self._held[sequence], self._running[sequence] = request.tokens, self.waiting.popleft()
            if sum(cache.length(other) for other in idle if other != sequence) > spare:
                self.forget()
            request.stats.cached_tokens = shared[sequence]
            self.speculator.start(sequence, request)

    def _truncate(self, sequence: int, length: int) -> None:
        self.speculator.truncate(sequence, length)
        self.model.cache.truncate(sequence, length)

    def _gather(self) -> list[_Feed]:
        unread = {s: request.tokens[self.model.cache.length(s) :] for s, request in self._running.items()}
        decoding = [sequence for sequence, tokens in unread.items() if len(tokens) == 1]
        budget = PROMPT_ROWS_WHILE_DECODING if decoding else MAX_ROWS
        feeds = []
        for sequence, tokens in unread.items():
            if len(tokens) > budget > 0 and sequence not in decoding:
                feeds.append(_Feed(sequence, tokens[:budget], None))
                budget = 0
            elif 1 < len(tokens) <= budget:
                feeds.append(_Feed(sequence, tokens[:-1], merge(tokens[-1], [])))
                budget -= len(tokens)
        trees = self.speculator.plan(decoding, other_rows=sum(len(feed.rows()) for feed in feeds))
        return feeds + [_Feed(sequence, [], tree) for sequence, tree in trees.items()]

    def _settle(self, feeds: Sequence[_Feed], outputs: Outputs) -> float:
        """Emit tokens and commit each sequence's path. Returns the seconds that drafters took to catch up."""
        first_row = first_output = 0
        drafting = 0.0
        for feed in feeds:
            request, nodes = self._running[feed.sequence], len(feed.tree.tokens) if feed.tree else 0
            own = Outputs(
                outputs.logits[first_output : first_output + nodes],
                outputs.top[first_output : first_output + nodes],
                tuple(states[first_row : first_row + len(feed.known) + nodes] for states in outputs.hidden),
            )
            first_row, first_output = first_row + len(feed.known) + nodes, first_output + nodes

            position, before = self.model.cache.length(feed.sequence), len(request.tokens)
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
        request = self._running[sequence]

        def choose(node: int) -> int | None:
            if not request.done and (token := request.choose(logits[node])) is not None:
                drafted = (*tree.paths[node], token) in tree.paths
                source = self.speculator.source(sequence, tree.paths[node], token) if drafted else None
                request.emit(token, logits[node], source)
                request.stats.accepted += drafted
            return None if request.done else request.tokens[-1]

        request.stats.drafted += len(tree.tokens) - 1
        return accepted_path(tree, choose)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
