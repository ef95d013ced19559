"""Join every drafter's guesses into the trees of the next step, and learn from how they fare."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from ....backends.contract import MAX_ROWS, Model
from ....refimpl.acceptance import Guess, Weights, learn
from ....refimpl.costs import StepCosts, expert_growth
from ....refimpl.planner import Candidate, best_first, choose
from ....refimpl.tree import Path, Tree, merge
from ..ngram.store import NgramStore
from ..request import Request
from .adapld import AdaPLDDrafter, States
from .drafter import Drafter, Verified
from .grammar import GrammarDrafter
from .head import HeadDrafter
from .lookup import LookupDrafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .recycled import RecycledDrafter
from .scopes import Scopes
from .session import Session
from .settings import DraftSettings

MAX_DRAFTS = 31  # nodes of one step, below the roots


class Speculator:
    def __init__(
        self, settings: DraftSettings, target: Model, ngrams: NgramStore | None, draft_model: Model | None
    ) -> None:
        self.settings = settings
        self._target = target
        self._draft_model = draft_model
        self.costs = StepCosts(growth=expert_growth(target.config))
        self.draft_costs = StepCosts()
        self._sessions: dict[int, Session] = {}
        self._scopes = Scopes(ngrams)
        self._states: dict[int, States] = defaultdict(lambda: States(target.config.width))

    def drafters(self, sequence: int, request: Request) -> list[Drafter]:
        sources = self.settings.sources
        prompt = request.prompt
        vocabulary = self._target.config.vocabulary
        tables = self._scopes.of(request.origin, self.settings)
        drafters: list[Drafter] = []
        if sources and request.prediction:
            drafters.append(LookupDrafter.of_prediction(request.prediction))
        if sources and request.matcher:
            drafters.append(GrammarDrafter(request.matcher, request.tokenizer, self.settings.offers_forced))
        if "lookup" in sources:
            drafters.append(LookupDrafter.of_history(request.tokens))
        if "ngram" in sources and tables.ngrams:
            drafters.append(NgramDrafter(tables.ngrams, prompt, vocabulary))
        if "adapld" in sources:
            # Beside other drafters, a pass through the head costs more than its branches bring.
            states = self._states[sequence]
            recompute = len(sources) == 1
            drafters.append(AdaPLDDrafter(self._target, states, prompt, self.settings.adapld, recompute))
        if "recycled" in sources:
            drafters.append(RecycledDrafter(tables.recycled, prompt))
        if "model" in sources and self._draft_model:
            drafters.append(
                ModelDrafter(self._draft_model, self.draft_costs, sequence, request.tokens, vocabulary)
            )
        if "head" in sources and self._draft_model:
            drafters.append(
                HeadDrafter(self._draft_model, self._target, self.draft_costs, sequence, request.tokens)
            )
        return drafters

    def start(self, sequence: int, request: Request) -> None:
        weights = self._scopes.of(request.origin, self.settings).weights[request.params.temperature == 0]
        self._sessions[sequence] = Session(request, self.drafters(sequence, request), weights)

    def truncate(self, sequence: int, length: int) -> None:
        if self._draft_model:
            cache = self._draft_model.cache
            shift = HeadDrafter.SHIFT if "head" in self.settings.sources else 0
            cache.truncate(sequence, cache.resumable(sequence, max(0, length - shift)))
        if not length:
            self._states.pop(sequence, None)

    def checkpoint(self, sequence: int) -> None:
        if self._draft_model:
            self._draft_model.cache.checkpoint(sequence)

    def plan(self, sequences: Sequence[int], other_rows: int) -> dict[int, Tree]:
        """Plan a tree for each sequence, for a step that also carries `other_rows` rows of prompts."""
        drafting = [sequence for sequence in sequences if self._sessions[sequence].drafters]
        nodes = self._choose(drafting, len(sequences), other_rows) if drafting else []
        return {
            s: merge(
                self._sessions[s].request.tokens[-1], [node.path for node in nodes if node.sequence == s]
            )
            for s in sequences
        }

    def _choose(self, drafting: Sequence[int], roots: int, other_rows: int) -> list[Candidate]:
        """Plan with the guesses at hand, and again whenever the draft model is worth asking for more."""
        rows = roots + other_rows
        cache = self._target.cache
        limit = min(MAX_DRAFTS, MAX_ROWS - rows, *(cache.context - cache.length(s) - 1 for s in drafting))

        def seconds(size: int) -> float:
            return self.costs.seconds(rows + size)

        while True:
            candidates = best_first(drafting, lambda sequence, path: self._sessions[sequence].children(path))
            if self.settings.fixed_size is None:
                nodes, rate = choose(candidates, roots, seconds, limit)
            else:
                nodes = list(islice(candidates, min(limit, self.settings.fixed_size)))
                rate = roots / seconds(0)
            if not {"model", "head"} & set(self.settings.sources):
                return nodes
            price = rate * (seconds(len(nodes) + 1) - seconds(len(nodes)))
            asked = False
            for s in drafting:
                own = [Candidate(1.0, s, ()), *(node for node in nodes if node.sequence == s)]
                asked |= self._sessions[s].consult_model(own, rate, price)
            if not asked:
                return nodes

    def source(self, sequence: int, path: Path, token: int) -> str:
        return self._sessions[sequence].source(path, token)

    def observe(self, sequence: int, step: Verified) -> None:
        session = self._sessions[sequence]
        for guesses, truth in session.examples(step.emitted):
            self.learn(guesses, truth, session.weights)
        session.observe(step)

    def learn(self, guesses: list[Guess], truth: int, weights: Weights) -> None:
        learn(guesses, truth, weights)

    def abandon(self, sequence: int) -> None:
        """Drop the drafters of a step that failed, without learning from them."""
        self._sessions.pop(sequence, None)
        if self._draft_model:
            self._draft_model.cache.rollback(sequence)

    def finish(self, sequence: int) -> None:
        if session := self._sessions.pop(sequence, None):
            for drafter in session.drafters:
                drafter.finish()
        self._scopes.trim()
