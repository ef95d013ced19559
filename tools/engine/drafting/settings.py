"""Says which drafters a mode uses, and what their cues weigh before anything has been learnt."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ....refimpl.acceptance import Weights
from ....refimpl.adapld import Settings
from ....refimpl.errors import Error
from .grammar import LIKELY

MODES = {
    "auto": ("lookup", "ngram", "adapld", "recycled", "model", "head"),
    "none": (),
    "ngram": ("ngram",),
    "adapld": ("adapld",),
    "model": ("model",),
    "head": ("head",),
}

# Beside the other drafters AdaPLD gains about 2%. Its 0.35 ms is more than that of a smaller model's step.
ADAPLD_PAYS_FROM = 10**9  # weights
LIKELY_WEIGHT = 4.0  # a chance of about three in four


class Beliefs(NamedTuple):
    """Weighs the cues twice, since a cheap drafter's cue says far less beside a draft model's answer."""

    unasked: Weights
    asked: Weights


@dataclass(frozen=True)
class DraftSettings:
    sources: tuple[str, ...]  # a request's prediction and grammar join them, unless there are none
    adapld: Settings = field(default_factory=Settings)
    fixed_size: int | None = None  # for comparisons: always verify this many nodes, whatever they cost
    offers_forced: bool = True  # for comparisons: if not, a grammar only rules guesses out
    weights: Beliefs | None = None  # for tuning: start from these

    def priors(self) -> Beliefs:
        """Return the weights that `tools/bench/replay.py` fitted for these sources."""
        if self.weights is not None:
            return Beliefs(*map(dict, self.weights))
        tables: dict[str, Weights] = json.loads(Path(__file__).with_name("priors.json").read_bytes())
        unasked = [source for source in self.sources if source not in ("model", "head")]
        return Beliefs(self._priors(tables, unasked), self._priors(tables, [*unasked, "model"]))

    def _priors(self, tables: dict[str, Weights], sources: list[str]) -> Weights:
        """Take the table of the sources together, or else join the tables of each alone."""
        together = "+".join(sources)
        names = [together] if together in tables else sources
        weights = {cue: weight for name in names for cue, weight in tables.get(name, {}).items()}
        # A user's prediction is at least as good a text to copy as the sequence's own past.
        copied = {
            cue.replace("lookup", "prediction"): weight for cue, weight in tables.get("lookup", {}).items()
        }
        # A multi-token head starts as a draft model does. No weights have been fitted to one.
        copied |= {
            cue.replace("model", "head"): weight for cue, weight in weights.items() if "head" in self.sources
        }
        return weights | copied | {LIKELY: LIKELY_WEIGHT}


def check_mode(mode: str, has_draft_model: bool) -> None:
    if mode not in MODES:
        raise Error(f"unknown draft mode {mode!r}; choose one of {', '.join(MODES)}")
    if mode == "model" and not has_draft_model:
        raise Error("the draft mode 'model' needs a draft model: give one with --draft-model")


def settings_for(mode: str, has_draft_model: bool, weights: int, has_head: bool = False) -> DraftSettings:
    if mode == "head" and not has_head:
        raise Error(
            "the draft mode 'head' needs a model with a multi-token head, and no memory budget: use auto"
        )
    left_out = {
        "model": not has_draft_model,
        "head": not has_head or (mode == "auto" and has_draft_model),
        "adapld": mode == "auto" and weights < ADAPLD_PAYS_FROM,
    }
    return DraftSettings(tuple(source for source in MODES[mode] if not left_out.get(source)))
