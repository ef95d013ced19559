"""Join every drafter's guesses into the trees of the next step, and learn from how they fare."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from ....backends.contract import MAX_ROWS, Model
from ....refimpl.acceptance import UNKNOWN, Guess, Weights, chances, learn
from ....refimpl.costs import StepCosts
from ....refimpl.planner import Candidate, best_first, choose
from ....refimpl.tree import Path, Tree, merge
from ..ngram_store import NgramStore
from ..request import Request
from . import recycled
from .adapld import AdaPLDDrafter, States
from .drafter import Drafter, Verified
from .lookup import LookupDrafter
from .model import ModelDrafter
from .ngram import NgramDrafter
from .settings import DraftSettings

MAX_DRAFTS = 31  # nodes of one step, below the roots


class _Session:
    """One request's drafters, and what they have said since its last step."""

    def __init__(self, request: Request, drafters: list[Drafter], weights: Weights) -> None:
        self.request, self.drafters, self.weights = request, drafters, weights
        self.model = next((drafter for drafter in drafters if isinstance(drafter, ModelDrafter)), None)
        self.guesses: dict[Path, list[Guess]] = {}
        self.chances: dict[Path, Mapping[int, float]] = {}

    def children(self, path: Path) -> Mapping[int, float]:
        if len(self.request.tokens) + len(path) + 1 >= self.request.limit:
            return {}  # the token after a child would be one too many
        if path not in self.chances:
            self.hear(path, [guess for drafter in self.drafters for guess in drafter.guesses(path)])
        return self.chances[path]

    def hear(self, path: Path, guesses: list[Guess]) -> None:
        self.guesses[path], self.chances[path] = guesses, chances(guesses, self.weights)

    def ask_model(self, paths: Sequence[Path]) -> None:
        assert self.model
        self.model.ask(paths)
        for path in filter(self.guesses.__contains__, paths):
            said = self.model.guesses(path)
            unsaid = self.chances[path].keys() - {guess.token for guess in said}
            self.hear(
                path, [*self.guesses[path], *said, *(Guess(token, "model against") for token in unsaid)]
            )


class Speculator:
    def __init__(
        self,
        settings: DraftSettings,
        target: Model,
        ngrams: NgramStore | None,
        draft_model: Model | None,
        on_lesson: Callable[[list[Guess], int], None] | None = None,
    ) -> None:
        self._on_lesson = on_lesson  # is shown each set of guesses with the token that came, for tuning
        self.settings, self._target, self._ngrams, self._draft_model = settings, target, ngrams, draft_model
        self.costs, self.draft_costs = StepCosts(), StepCosts()
        self._sessions: dict[int, _Session] = {}
        self._weights: dict[bool, Weights] = defaultdict(
            settings.priors
        )  # for greedy and for sampled requests
        self._recycled: recycled.Table = {}
        self._states: dict[int, States] = defaultdict(lambda: States(target.config.width))
        self._model_hits = (
            0.65  # the recent chance of the best guess at a node that the model was asked about
        )

    def drafters(self, sequence: int, request: Request) -> list[Drafter]:
        sources, prompt = self.settings.sources, request.prompt
        drafters: list[Drafter] = []
        if sources and request.prediction:
            drafters.append(LookupDrafter.of_prediction(request.prediction))
        if "lookup" in sources:
            drafters.append(LookupDrafter.of_history(prompt))
        if "ngram" in sources and self._ngrams:
            drafters.append(NgramDrafter(self._ngrams, prompt))
        if "adapld" in sources:
            states, alone = self._states[sequence], len(sources) == 1
            drafters.append(
                AdaPLDDrafter(self._target, states, prompt, self.settings.adapld, recompute=alone)
            )
        if "recycled" in sources:
            drafters.append(recycled.RecycledDrafter(self._recycled, prompt))
        if "model" in sources and self._draft_model:
            vocabulary = self._target.config.vocabulary
            drafters.append(
                ModelDrafter(self._draft_model, self.draft_costs, sequence, request.tokens, vocabulary)
            )
        return drafters

    def start(self, sequence: int, request: Request) -> None:
        weights = self._weights[request.params.temperature == 0]
        self._sessions[sequence] = _Session(request, self.drafters(sequence, request), weights)

    def truncate(self, sequence: int, length: int) -> None:
        if self._draft_model:
            cache = self._draft_model.cache
            cache.truncate(sequence, min(length, cache.length(sequence)))
        if not length:
            self._states.pop(sequence, None)

    def plan(self, sequences: Sequence[int], other_rows: int) -> dict[int, Tree]:
        """A tree for each sequence, for a step that also carries `other_rows` rows of prompts."""
        sessions = {sequence: self._sessions[sequence] for sequence in sequences}
        drafting = [sequence for sequence, session in sessions.items() if session.drafters]
        nodes = self._choose(drafting, len(sequences), other_rows) if drafting else []
        return {
            sequence: merge(
                session.request.tokens[-1], [node.path for node in nodes if node.sequence == sequence]
            )
            for sequence, session in sessions.items()
        }

    def _choose(self, drafting: Sequence[int], roots: int, other_rows: int) -> list[Candidate]:
        rows, cache = roots + other_rows, self._target.cache
        limit = min(MAX_DRAFTS, MAX_ROWS - rows, *(cache.context - cache.length(s) - 1 for s in drafting))

        def seconds(size: int) -> float:
            return self.costs.seconds(rows + size)

        while True:
            candidates = best_first(drafting, lambda sequence, path: self._sessions[sequence].children(path))
            if self.settings.fixed_size is None:
                nodes, rate = choose(candidates, roots, seconds, limit)
            else:
                nodes, rate = (
                    list(islice(candidates, min(limit, self.settings.fixed_size))),
                    roots / seconds(0),
                )
            price = rate * (seconds(len(nodes) + 1) - seconds(len(nodes)))  # of one more row, in tokens
            if not self._ask_draft_model([*(Candidate(1.0, s, ()) for s in drafting), *nodes], rate, price):
                return nodes

    def _ask_draft_model(self, nodes: Sequence[Candidate], rate: float, price: float) -> bool:
        """Run it on the nodes that it has not seen, where the tokens that it may add are worth the time."""
        asked = False
        for sequence in {node.sequence for node in nodes}:
            session = self._sessions[sequence]
            if not (model := session.model):
                continue
            new = [node for node in nodes if node.sequence == sequence and not model.has_answered(node.path)]
            gain = 0.0
            for chance, _, path in new:
                if len(session.request.tokens) + len(path) + 1 < session.request.limit:
                    at_hand = chance * max(session.children(path).values(), default=0.0)
                    gain += max(0.0, chance * self._model_hits - max(at_hand, PRICE_SHARE * price))
            paths = [node.path for node in new]
            if gain and (rows := model.rows_needed(paths)) and gain > rate * self.draft_costs.seconds(rows):
                session.ask_model(paths)
                asked = True
        return asked

    def source(self, sequence: int, path: Path, token: int) -> str:
        """The drafter whose cue did most for this guess."""
        session = self._sessions[sequence]
        cues = [guess.cue for guess in session.guesses[path] if guess.token == token]
        return max(cues, key=lambda cue: session.weights.get(cue, UNKNOWN)).partition(" ")[0]

    def observe(self, sequence: int, step: Verified) -> None:
        session = self._sessions[sequence]
        for depth, truth in enumerate(step.emitted):
            if guesses := session.guesses.get(tuple(step.emitted[:depth])):
                learn(guesses, truth, session.weights)
                if self._on_lesson:
                    self._on_lesson(guesses, truth)
        session.guesses, session.chances = {}, {}
        for drafter in session.drafters:
            drafter.observe(step)

    def abandon(self, sequence: int) -> None:
        """A step was interrupted, so the drafters may be anywhere. The request goes on without them."""
        if self._draft_model:
            self._draft_model.cache.rollback(sequence)
        self._sessions[sequence].drafters = []

    def finish(self, sequence: int) -> None:
        for drafter in self._sessions.pop(sequence).drafters:
            drafter.finish()


PRICE_SHARE = 0.5
