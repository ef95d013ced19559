"""What quantising cost, as the perplexity of both models on one text."""

import math
from pathlib import Path

from ...backends.checkpoint import Progress
from ...refimpl.errors import Error
from ..engine.llm import LLM
from ..engine.params import SamplingParams
from ..formats.model import ModelFiles
from .model import LONG_TOKEN

WINDOW = 512
LEAST_TOKENS = 4  # that a window can be scored on
RUINED = 3.0  # times the original's perplexity
STORY_START = "Once upon a time"


class Judge:
    """Scores the original at once, so that a text that will not do is refused before the long work."""

    def __init__(
        self, files: ModelFiles, text: str | None, chunks: int, threads: int | None, progress: Progress
    ) -> None:
        self._chunks = chunks
        self._threads = threads
        self._progress = progress
        self._context = min(WINDOW, files.checkpoint.config.context)
        with self._load(files.path, "none") as original:
            if text is None:  # the model's own writing is a fair test of how far its copy strays
                text = "".join(_story(original, seed) for seed in range(chunks))
            self._text = text[: LONG_TOKEN * WINDOW * chunks]
            tokens = len(files.tokenizer.encode(self._text, parse_special=False))
            if tokens < LEAST_TOKENS:
                raise Error(f"the test text has {tokens} tokens: give --test a text of {WINDOW} or more")
            self._window = min(self._context, tokens)
            self.before = original.perplexity(self._text, self._window, chunks)
        self.after = math.nan
        if not math.isfinite(self.before.perplexity):
            raise Error(f"the perplexity of {files.path} is not finite: check that its weights are sound")

    def score_result(self, folder: Path) -> None:
        """Set `after` to the perplexity of the quantised model."""
        with self._load(folder, None) as result:
            self.after = result.perplexity(self._text, self._window, self._chunks).perplexity

    @property
    def ruined(self) -> bool:
        return not self.after < RUINED * self.before.perplexity  # which holds for NaN too

    @property
    def verdict(self) -> str:
        return f"its perplexity goes from {self.before.perplexity:,.1f} to {self.after:,.1f}"

    def _load(self, path: Path, quant: str | None) -> LLM:
        return LLM(
            path, quant, threads=self._threads, context=self._context, draft="none", progress=self._progress
        )


def _story(model: LLM, seed: int) -> str:
    params = SamplingParams(max_tokens=WINDOW, temperature=1.0, top_k=40, seed=seed, ignore_eos=True)
    return STORY_START + model.generate(STORY_START, params).text
