"""Runs llama.cpp as a runner: plain, with prompt lookup, and with a draft model.

It gets every advantage that we can give it. It uses the flash-attention setting that decodes faster. For
each prompt it uses the draft length that would be fastest on the answer, which a rehearsal finds out.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from statistics import median

import numpy as np

from ....backends.contract import MAX_ROWS
from ....refimpl.kv import chain
from ...engine.drafting.settings import DraftSettings
from ...engine.loading import Loaded
from ...engine.ngram.store import NgramSession, NgramStore
from ...engine.scheduling.overlap import common_length
from .peer import LlamaCpp
from .race import OurRunner, Run, race
from .timing import seconds

LENGTHS = range(1, 9)
DEPTH = 256  # tokens of context at which its steps are timed
PLAIN = "llama.cpp"

Draft = Callable[[list[int], int], list[int]]  # (the tokens so far, the most to draft)


class Contest:
    """Holds what the runners share. A prompt is read once; each gets a copy and is charged the time."""

    def __init__(self, loaded: Loaded, context: int, sequence: int) -> None:
        self.loaded = loaded
        self._sequence = sequence
        self._context = context
        both = {flash: self._open(loaded.files.path, flash) for flash in (False, True)}
        self._flash = min(both, key=lambda flash: _step_seconds(both[flash], [1])[1])
        self.reader = both[self._flash]
        self.costs = _step_seconds(self.reader, range(1, LENGTHS.stop + 1))
        self.drafter = self._open(loaded.draft_path, self._flash) if loaded.draft_path else None
        self.draft_cost = _step_seconds(self.drafter, [1])[1] if self.drafter else 0.0
        self.read = lru_cache(maxsize=1)(self._read)
        self.rehearse = lru_cache(maxsize=1)(self._rehearse)

    def _open(self, path: Path, flash: bool) -> LlamaCpp:
        return LlamaCpp(path, self.loaded.threads, max(self._context, DEPTH) + 2 * LENGTHS.stop, flash)

    def runners(self) -> list["PeerRunner"]:
        kinds = [PeerRunner, LookupRunner, *([DraftModelRunner] if self.drafter else [])]
        return [kind(self, self._open(self.loaded.files.path, self._flash)) for kind in kinds]

    def _read(self, prompt: tuple[int, ...]) -> tuple[int, float]:
        """Return the first token, and the seconds that it took."""
        start = time.perf_counter()
        return int(np.argmax(self.reader.run(prompt, 0)[0])), time.perf_counter() - start

    def _rehearse(self, prompt: tuple[int, ...], max_tokens: int) -> list[int]:
        runner = OurRunner("rehearsal", self.loaded, DraftSettings(("lookup",)), self._sequence)
        return race([runner], list(prompt), max_tokens)[runner.name].tokens

    def draft_model_choices(self, tokens: list[int], first: int) -> list[int]:
        """Return what the draft model would take after each of the tokens from `first` on."""
        model = self.loaded.draft_model
        choices = []
        assert model
        for start in range(0, len(tokens), MAX_ROWS):
            piece = tokens[start : start + MAX_ROWS]
            choices += model.step(chain(piece, self._sequence, start + len(piece) - first)).top[:, 0].tolist()
            model.cache.commit(self._sequence, range(len(piece)))
        model.cache.truncate(self._sequence, 0)
        return choices

    def best_length(
        self, answer: int, outcome: Callable[[int, int], tuple[int, int]], draft_cost: float = 0
    ) -> int:
        """Find the draft length that would be fastest on an answer of this many tokens.

        `outcome(tokens so far, length)` gives how many tokens would be drafted, and how many accepted.
        """

        def total_seconds(length: int) -> float:
            done = 1
            total = 0.0
            while done < answer:
                drafted, accepted = outcome(done, length)
                done += 1 + accepted
                total += self.costs[1 + drafted] + drafted * draft_cost
            return total

        return min(LENGTHS, key=total_seconds)


class PeerRunner:
    name = PLAIN
    plain = PLAIN
    keeps_spinning = True

    def __init__(self, contest: Contest, target: LlamaCpp) -> None:
        self.contest = contest
        self._target = target

    def prepare(self, prompt: list[int], max_tokens: int, result: Run) -> tuple[Draft, int]:
        """Return the way to draft for this prompt, and the draft length."""
        return lambda tokens, most: [], 0

    def run(self, prompt: list[int], max_tokens: int, result: Run) -> Iterator[None]:
        first, result.prefill_seconds = self.contest.read(tuple(prompt))
        self._target.copy_cache_from(self.contest.reader)
        draft, length = self.prepare(prompt, max_tokens, result)
        fresh = [first]
        ends = self.contest.loaded.files.end_tokens
        while True:
            for token in fresh:
                if token in ends:
                    return
                result.tokens.append(token)
            if len(result.tokens) >= max_tokens:
                return
            yield
            tokens = prompt + result.tokens
            start = time.perf_counter()
            guesses = draft(tokens, min(length, max_tokens - len(result.tokens) - 1))
            result.draft_seconds += time.perf_counter() - start
            choices = [
                int(np.argmax(row)) for row in self._target.run([tokens[-1], *guesses], len(tokens) - 1, True)
            ]
            fresh = choices[: 1 + common_length(guesses, choices)]
            result.decode_seconds += time.perf_counter() - start
            result.steps += 1


class LookupRunner(PeerRunner):
    """Drafts by llama.cpp's n-gram rule, with our faster implementation of it."""

    name = "llama.cpp lookup"

    def prepare(self, prompt: list[int], max_tokens: int, result: Run) -> tuple[Draft, int]:
        loaded = self.contest.loaded
        answer = self.contest.rehearse(tuple(prompt), max_tokens)
        store = NgramStore(loaded.backend, loaded.files.tokenizer, loaded.ngram_static)

        def drafting(session: NgramSession, known: int) -> Draft:
            def draft(tokens: list[int], most: int) -> list[int]:
                nonlocal known
                session.extend(tokens[known:])
                known = len(tokens)
                return [drafted.token for drafted in session.draft(most)]

            return draft

        rehearsed = drafting(store.start(prompt), len(prompt))
        drafts = [rehearsed(prompt + answer[:done], LENGTHS[-1]) for done in range(len(answer))]

        def outcome(done: int, length: int) -> tuple[int, int]:
            return len(drafts[done][:length]), common_length(drafts[done][:length], answer[done:])

        return drafting(store.start(prompt), len(prompt)), self.contest.best_length(len(answer), outcome)


class DraftModelRunner(PeerRunner):
    name = "llama.cpp draft model"

    def prepare(self, prompt: list[int], max_tokens: int, result: Run) -> tuple[Draft, int]:
        drafter = self.contest.drafter
        answer = self.contest.rehearse(tuple(prompt), max_tokens)
        assert drafter
        choices = self.contest.draft_model_choices(prompt + answer, len(prompt) - 1)
        result.prefill_seconds += seconds(drafter.run, prompt, 0)
        held = list(prompt)

        def draft(tokens: list[int], most: int) -> list[int]:
            nonlocal held
            guesses: list[int] = []
            for _ in range(most):
                shared = common_length(held, (tokens + guesses)[:-1])
                held = tokens + guesses
                guesses.append(int(np.argmax(drafter.run(held[shared:], shared)[0])))
            return guesses

        def outcome(done: int, length: int) -> tuple[int, int]:
            return length, common_length(choices[done : done + length], answer[done:])

        return draft, self.contest.best_length(len(answer), outcome, self.contest.draft_cost)


def _step_seconds(model: LlamaCpp, row_counts: Sequence[int]) -> dict[int, float]:
    """Time a step of each row count. The steps follow each other with no pause, as they do in decoding."""
    model.run([0] * DEPTH, 0)
    rounds = [{rows: seconds(model.run, [0] * rows, DEPTH, True) for rows in row_counts} for _ in range(3)]
    return {rows: median(times[rows] for times in rounds) for rows in row_counts}
