"""Collects the guesses of one request's drafters between two steps."""

from collections.abc import Iterator, Mapping, Sequence

from ....refimpl.acceptance import UNKNOWN, Guess, Weights, chances
from ....refimpl.planner import Candidate
from ....refimpl.tree import Path
from ..request import Request
from .drafter import Drafter, Verified
from .grammar import FORCED, GrammarDrafter
from .model import ModelDrafter

# The chance that a draft model's guess is given before it is asked. In replays, 0.8 to 1 did equally well.
ASSUMED_CHANCE = 0.9


class Session:
    def __init__(self, request: Request, drafters: list[Drafter], weights: Weights) -> None:
        self.request = request
        self.drafters = drafters
        self.weights = weights
        self._model = next((drafter for drafter in drafters if isinstance(drafter, ModelDrafter)), None)
        self._grammar = next((drafter for drafter in drafters if isinstance(drafter, GrammarDrafter)), None)
        self._guesses: dict[Path, list[Guess]] = {}
        self._chances: dict[Path, Mapping[int, float]] = {}

    def children(self, path: Path) -> Mapping[int, float]:
        """Return each token that is guessed to follow `path`, with its chance."""
        if not self._may_grow(path):
            return {}
        if path not in self._chances:
            self._set_guesses(path, [guess for drafter in self.drafters for guess in drafter.guesses(path)])
        return self._chances[path]

    def _may_grow(self, path: Path) -> bool:
        """Tell whether the request has room for a child of `path`, and for the token after that."""
        return len(self.request.tokens) + len(path) + 1 < self.request.limit

    def _set_guesses(self, path: Path, guesses: list[Guess]) -> None:
        if self._grammar:
            guesses = self._grammar.possible(path, guesses)
        self._guesses[path] = guesses
        forced = _forced(guesses)
        self._chances[path] = {forced.token: 1.0} if forced else chances(guesses, self.weights)

    def consult_model(self, nodes: Sequence[Candidate], rate: float, price: float) -> bool:
        """Run the draft model on the nodes that it has not seen, if that is worth its time.

        `rate` is in tokens a second, and `price` is the tokens that one more row must bring to pay.
        """
        if not (model := self._model):
            return False
        new = [node for node in nodes if self._may_grow(node.path) and model.can_ask(node.path)]
        gain = 0.0
        for chance, _, path in new:
            best_so_far = chance * max(self.children(path).values(), default=0.0)
            gain += max(0.0, chance * ASSUMED_CHANCE - max(best_so_far, price))
        paths = [node.path for node in new]
        if not gain or gain <= rate * model.seconds_to_ask(paths):
            return False

        model.ask(paths)
        for path in paths:
            said = model.guesses(path)
            unsaid = self._chances[path].keys() - {guess.token for guess in said}
            self._set_guesses(
                path,
                [*self._guesses[path], *said, *(Guess(token, f"{model.NAME} against") for token in unsaid)],
            )
        return True

    def source(self, path: Path, token: int) -> str:
        """Name the drafter whose cue did most for this guess."""
        if _forced(self._guesses[path]):
            return "grammar"
        cues = [guess.cue for guess in self._guesses[path] if guess.token == token]
        return max(cues, key=lambda cue: self.weights.get(cue, UNKNOWN)).partition(" ")[0]

    def examples(self, emitted: Sequence[int]) -> Iterator[tuple[list[Guess], int]]:
        """Yield the guesses at each token that was then emitted, with that token."""
        for depth, truth in enumerate(emitted):
            guesses = self._guesses.get(tuple(emitted[:depth]))
            if guesses and not _forced(guesses):  # a forced token says nothing about the other drafters
                yield guesses, truth

    def observe(self, step: Verified) -> None:
        self._guesses = {}
        self._chances = {}
        for drafter in self.drafters:
            drafter.observe(step)


def _forced(guesses: Sequence[Guess]) -> Guess | None:
    return next((guess for guess in guesses if guess.cue == FORCED), None)
