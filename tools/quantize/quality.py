"""What quantising cost, as the perplexity of both models on one text."""

from pathlib import Path

from ...backends.checkpoint import Progress
from ..engine.llm import LLM
from ..engine.params import SamplingParams
from ..formats.model import ModelFiles
from .model import LONG_TOKEN

WINDOW = 512
USELESS = 3.0  # times the original's perplexity
STORY_START = "Once upon a time"


class Judge:
    """Scores the original at once, so that a text that will not do is refused before the long work."""

    def __init__(
        self, files: ModelFiles, text: str | None, chunks: int, threads: int | None, progress: Progress
    ) -> None:
        self._chunks, self._threads, self._progress = chunks, threads, progress
        self._context = min(WINDOW, files.checkpoint.config.context)
        original = self._load(files.path, "none")
        if text is None:  # the model's own writing is a fair test of how far its copy strays
            params = SamplingParams(max_tokens=WINDOW, temperature=1.0, top_k=40, seed=0, ignore_eos=True)
            text = STORY_START + original.generate(STORY_START, params).text
        self._text = text = text[: LONG_TOKEN * WINDOW * chunks]
        tokens = len(files.tokenizer.encode(text, parse_special=False))
        self._window = max(4, min(self._context, tokens))
        self.before = original.perplexity(text, self._window, chunks)

    def after(self, folder: Path) -> float:
        return self._load(folder, None).perplexity(self._text, self._window, self._chunks).perplexity

    def _load(self, folder: Path, quant: str | None) -> LLM:
        return LLM(
            folder, quant, threads=self._threads, context=self._context, draft="none", progress=self._progress
        )
