"""Assigns requests to the model's sequences, and remembers what finished requests have left there."""

from collections import Counter
from collections.abc import Iterable

from ....backends.contract import Model
from ....refimpl.kv import CHECKPOINTS
from ....refimpl.memory import PAGE
from ..drafting.speculator import MAX_DRAFTS, Speculator
from ..request import Request
from .fairness import Waiting
from .reuse import may_overwrite, reusable_rows

HEADROOM = 256  # tokens that every request can still gain when another is admitted
PROMPT_TAIL = 8  # tokens, which cover the opening of an answer and of its reasoning
PROMPT_ROWS_A_STEP = 4  # that a CPU reads in about the time of one step of decoding


class Sequences:
    """Shares a prefix by handing on the sequence that holds it, since the cache cannot copy one."""

    def __init__(self, model: Model, speculator: Speculator, sequences: Iterable[int]) -> None:
        self._cache = model.cache
        self._speculator = speculator
        plan = model.plan
        # One context is left for a sequence outside the scheduler.
        self._room = max(plan.context, (plan.capacity or plan.sequences * plan.context) - plan.context)
        self.waiting = Waiting()
        self.running: dict[int, Request] = {}  # oldest first
        # The last request of each idle sequence, least recent first. The cache holds its first tokens.
        self._idle: dict[int, Request | None] = dict.fromkeys(sequences)
        self._following: dict[Request, Request] = {}  # who waits for whose sequence

    def retire(self) -> None:
        for sequence in [sequence for sequence, request in self.running.items() if request.done]:
            self._vacate(sequence)

    def admit(self) -> None:
        """Start waiting requests, and make room for the next step."""
        self._following = {
            follower: leader
            for follower, leader in self._following.items()
            if not follower.done and leader in self.running.values()
        }
        while self.waiting and self._admit_one():
            pass
        self._make_room()

    def abandon(self, failure: BaseException) -> None:
        """End the requests of a step that failed, and empty their sequences, which may be half written."""
        for request in self.running.values() or self.waiting:  # if none ran, starting one is what failed
            request.abort(failure)
        for sequence in list(self.running):
            self._idle[sequence] = None
            del self.running[sequence]
            self._speculator.abandon(sequence)
        for sequence in self._idle:
            self._cache.rollback(sequence)
        self.forget()

    def forget(self) -> None:
        for sequence in self._idle:
            self._truncate(sequence, 0)

    def _admit_one(self) -> bool:
        """Move the next waiting request a stage towards running. Return whether there is more to try."""
        running = Counter(request.origin for request in self.running.values())
        request = self.waiting.first(running, passed_over=self._following)
        if request is None:
            return False
        if self._idle and self._needs([request, *self.running.values()], HEADROOM) <= self._room:
            self._start_or_follow(request)
            return True
        greediest, count = running.most_common(1)[0]
        if running[request.origin] or count == 1:
            return False
        # A call with many choices must not keep out a call that has none running.
        its_own = [sequence for sequence, other in self.running.items() if other.origin is greediest]
        self._preempt(min(its_own, key=self._cache.length))
        return True

    def _start_or_follow(self, request: Request) -> None:
        shared = dict.fromkeys(self._idle, 0)
        worth = dict.fromkeys(self._idle, 0)
        longest_common = 0
        for sequence, last in self._idle.items():
            if last:
                held = self._cache.length(sequence)
                common = min(held, reusable_rows(request, last))
                longest_common = max(longest_common, common)
                shared[sequence] = self._cache.resumable(sequence, common)
                worth[sequence] = shared[sequence] * may_overwrite(request, last, shared[sequence], held)
        sequence = max(self._idle, key=lambda s: (worth[s], not self._cache.length(s)))
        if leader := self._worth_waiting_for(request, shared[sequence]):
            self._following[request] = leader
            return

        self._truncate(sequence, shared[sequence])
        if self._cache.recurs or self._cache.slides:
            self._plan_checkpoints(request, self._idle[sequence], shared[sequence], longest_common)
        request.start(self._idle[sequence], shared[sequence])
        self._speculator.start(sequence, request)
        self.running[sequence] = request
        del self._idle[sequence]
        self.waiting.remove(request)

    def _plan_checkpoints(self, request: Request, last: Request | None, cached: int, common: int) -> None:
        """Choose where later requests are likely to part from this one, since its state cannot be cut back.

        One place is where this one parted from the others, as after a system prompt. The other is just
        before the prompt's end, which a template rewrites in the next turn, and another sample reads again.
        """
        inherited = {length for length in (last.checkpoints if last else ()) if length <= cached}
        wanted = common, request.stats.prompt_tokens - PROMPT_TAIL
        new = {length for length in wanted if length >= cached + PROMPT_TAIL}
        request.checkpoints = set(sorted(inherited)[-CHECKPOINTS:]) | new

    def _worth_waiting_for(self, request: Request, at_hand: int) -> Request | None:
        """Find a running request that will leave its prefix sooner than this one could read it again."""
        for leader in self.running.values():
            ahead = [leader, *(other for other, its in self._following.items() if its is leader)]
            steps = sum(max(1, other.limit - len(other.tokens)) for other in ahead)
            shared = reusable_rows(request, leader)
            pays = shared - at_hand > PROMPT_ROWS_A_STEP * steps
            if pays and may_overwrite(request, leader, shared, leader.limit):
                return leader
        return None

    def _make_room(self) -> None:
        """Preempt the newest requests until the rest fit. No answer has room reserved: few need it all."""
        while (spare := self._room - self._needs(self.running.values(), 0)) < 0:
            self._preempt(next(reversed(self.running)))
        for sequence in reversed(self._idle):
            if self._cache.length(sequence) > spare:
                self._truncate(sequence, spare // PAGE * PAGE)  # `spare` would tell of others' lengths
            spare -= self._cache.length(sequence)

    def _needs(self, requests: Iterable[Request], growth: int) -> int:
        lengths = (min(len(request.tokens) + growth, request.limit) for request in requests)
        return sum(min(length + MAX_DRAFTS, self._cache.context) for length in lengths)

    def _vacate(self, sequence: int) -> None:
        self._idle[sequence] = self.running.pop(sequence)
        self._speculator.finish(sequence)

    def _preempt(self, sequence: int) -> None:
        self.waiting.put_back(self.running[sequence])
        self._vacate(sequence)

    def _truncate(self, sequence: int, length: int) -> None:
        length = self._cache.resumable(sequence, length)
        self._speculator.truncate(sequence, length)
        self._cache.truncate(sequence, length)
