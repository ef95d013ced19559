"""From the arguments of `LLM` to models that are ready to step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ...backends.budget import budget_bytes
from ...backends.checkpoint import Progress, no_progress
from ...backends.contract import Backend, Model, ModelPlan
from ...backends.cpu import MAX_THREADS, default_threads
from ...backends.registry import get_backend, load_models, streamer_of
from ...refimpl.decoder import DecoderConfig
from ...refimpl.errors import Error
from ...refimpl.memory import StreamedCosts
from ..formats.model import ModelFiles, open_model
from .budget import fit_to_budget
from .drafting.adapld import taps
from .drafting.settings import DraftSettings, check_mode, settings_for
from .drafting.speculator import Speculator
from .ngram.store import NgramStore
from .params import require_whole
from .scheduling.scheduler import Scheduler

SEQUENCES = 16  # that generate at once; more requests wait their turn
MAX_CONTEXT = 1 << 20

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Loaded:
    files: ModelFiles
    backend: Backend
    threads: int
    target: Model
    draft_model: Model | None
    draft_path: Path | None
    settings: DraftSettings
    ngrams: NgramStore | None
    ngram_static: Location | None
    at_once: int = SEQUENCES  # requests; a memory budget may leave room for fewer

    def with_settings(self, settings: DraftSettings) -> "Loaded":
        """The same models, with other drafters that have seen nothing yet."""
        return replace(
            self, settings=settings, ngrams=NgramStore(self.backend, self.files.tokenizer, self.ngram_static)
        )

    def scheduler(self, sequences: Sequence[int]) -> Scheduler:
        speculator = Speculator(self.settings, self.target, self.ngrams, self.draft_model)
        if self.target.plan.reserved:
            speculator.costs = StreamedCosts(lambda: self.target.waited)
        draw = self.backend.all_kernels["sample"]
        return Scheduler(self.target, speculator, sequences[: self.at_once], draw)


def kv_bytes(config: DecoderConfig) -> int:
    """Of one position: a float16 key and value for each layer and KV head."""
    return 4 * config.layers * config.kv_heads * config.head_dim


def require_location(name: str, location: object) -> None:
    if not isinstance(location, str | os.PathLike):
        raise Error(f"{name} must be a hub name or a path, not {type(location).__name__}")


def require_sizes(threads: int | None, context: int | None, max_context: int) -> None:
    if threads is not None:
        require_whole("threads", threads, 1, MAX_THREADS)
    if context is not None:
        require_whole("context", context, 1, max_context)


def load(
    model: Location,
    quant: str | None = None,
    backend_name: str | None = None,
    threads: int | None = None,
    context: int | None = None,
    draft: str = "auto",
    draft_model: Location | None = None,
    ngram_static: Location | None = None,
    ngram_dynamic: Location | None = None,
    progress: Progress = no_progress,
    inputs: str = "int8",
    memory_budget: int | str | None = None,
    revision: str | None = None,
    pre_tokenizer: str | None = None,
) -> Loaded:
    # Whatever can be refused is refused before the download, or at least before the repacking.
    require_location("model", model)
    require_location("draft_model", draft_model or "")
    require_sizes(threads, context, MAX_CONTEXT)
    check_mode(draft, draft_model is not None)
    backend, threads = get_backend(backend_name), threads or default_threads()
    budget = None if memory_budget is None else (streamer_of(backend), budget_bytes(memory_budget))

    files = open_model(
        model,
        quant,
        progress,
        inputs,
        revision=revision,
        pre_tokenizer=pre_tokenizer,
        kernels=backend.all_kernels,
    )
    config = files.checkpoint.config
    settings = settings_for(draft, draft_model is not None, files.checkpoint.weight_count)
    chosen_context, context = context, context or min(config.context, MAX_CONTEXT)
    # The cache costs only what is used. Requests that could fill a quarter of memory wait for each other.
    shared = max(context, min(SEQUENCES * context, psutil.virtual_memory().total // 4 // kv_bytes(config)))
    tapped = taps(settings.adapld, config.layers) if "adapld" in settings.sources else ()
    plans = [ModelPlan(files.checkpoint, context, SEQUENCES + 1, shared + context, tapped)]

    draft_path = None
    if draft_model is not None and "model" in settings.sources:
        drafter = open_model(
            draft_model, progress=progress, pre_tokenizer=pre_tokenizer, kernels=backend.all_kernels
        )
        if not drafter.tokenizer.agrees_with(files.tokenizer):
            raise Error(
                f"the draft model {draft_model} has another tokenizer than {model}: use one of its family"
            )
        draft_path, draft_context = drafter.path, min(context, drafter.checkpoint.config.context)
        plans.append(ModelPlan(drafter.checkpoint, draft_context, SEQUENCES + 1))

    at_once = SEQUENCES
    if budget:
        plans, at_once = fit_to_budget(*budget, plans, threads, chosen_context, at_once)

    uses_ngrams = "ngram" in settings.sources
    ngrams = NgramStore(backend, files.tokenizer, ngram_static, ngram_dynamic) if uses_ngrams else None
    target, *rest = load_models(backend, plans, threads, progress, memory_budget)
    small = rest[0] if rest else None
    return Loaded(files, backend, threads, target, small, draft_path, settings, ngrams, ngram_static, at_once)
