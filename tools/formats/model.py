"""Open a model by hub name, folder or file. Its weights stay on disk until a backend asks for them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...backends.checkpoint import Checkpoint, Progress, no_progress, weights_digest
from ...refimpl.errors import Error
from ...refimpl.weights import QUANTIZERS
from . import DEFAULT_MODEL, hub
from .chat import ChatTemplate, template_from_folder, template_from_gguf
from .checkpoint import LLADA, SAFETENSORS, checkpoint_from_safetensors
from .config import config_from_json, quantization_from_json, require_kind
from .digest import hash_json, tokenizer_content
from .generation import (
    GenerationSettings,
    generation_from_gguf,
    generation_from_json,
    read_generation_config,
    stated_end_tokens,
)
from .gguf import part_names, read_gguf
from .gguf_checkpoint import checkpoint_from_gguf
from .masking import Masking, masking_from_gguf, masking_from_json
from .roberta import roberta_checkpoint
from .safetensors import read_safetensors
from .settings import Settings
from .ternary import with_float_inputs
from .text import read_json
from .tokenizer import Tokenizer, tokenizer_from_folder, tokenizer_from_gguf

QUANTS = (*QUANTIZERS, "fairy2i", "none")


@dataclass(frozen=True)
class ModelFiles:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    end_tokens: frozenset[int]  # all within the checkpoint's vocabulary
    path: Path  # the folder, or the first GGUF file
    masking: Masking | None = None  # of a mask predictor
    generation: GenerationSettings = field(default_factory=GenerationSettings)
    pre_tokenizer: str | None = None  # the user's choice, for a GGUF file

    def digest(self) -> str:
        """Hash all of the model that can change an answer. Where its files lie makes no difference."""
        template = self.chat_template
        content = {
            "weights": weights_digest(self.checkpoint),  # with the configuration
            "tokenizer": tokenizer_content(self.path),
            "pre_tokenizer": self.pre_tokenizer,
            "template": template and [template.source, template.tool_source],
            "end_tokens": sorted(self.end_tokens),
            "banned": self.generation.banned,
            "banned_first": sorted(self.generation.banned_first),
        }
        # Leaving out what is empty lets a later release add a part, and keep other models' digests.
        return hash_json({name: part for name, part in content.items() if part})


def open_model(
    model: str | os.PathLike[str],
    quant: str | None = None,
    progress: Progress = no_progress,
    inputs: str = "int8",
    *,
    mask_predictor: bool = False,
    revision: str | None = None,
    pre_tokenizer: str | None = None,
) -> ModelFiles:
    """`quant` converts dense matrices. A model of another kind than `mask_predictor` says is refused.

    By default exactly ternary ones are packed, other safetensors become q8_0, and GGUF stays as it is.
    """
    if quant is not None and quant not in QUANTS:
        raise Error(f"unknown quant {quant!r}: choose from {', '.join(QUANTS)}")
    if inputs not in ("int8", "float"):
        raise Error(f"unknown inputs {inputs!r}: choose int8 or float")
    try:
        path = _locate(model, lambda name: hub.fetch(name, progress, mask_predictor, revision))
        files = _open_folder(path, quant) if path.is_dir() else _open_gguf(path, quant, pre_tokenizer)
    except OSError as error:
        raise Error(f"cannot read {error.filename or model}: {error.strerror}") from error
    require_kind(Path(model), files.checkpoint.config, mask_predictor)
    return replace(files, checkpoint=with_float_inputs(files.checkpoint)) if inputs == "float" else files


def open_tokenizer(
    model: str,
    progress: Progress = no_progress,
    *,
    revision: str | None = None,
    pre_tokenizer: str | None = None,
) -> Tokenizer:
    """A model's tokenizer, whether or not tritspec can run its weights."""
    try:
        path = _locate(model, lambda name: hub.fetch_tokenizer(name, progress, revision))
        if path.is_dir():
            return tokenizer_from_folder(path)
        metadata, _ = read_gguf(path.with_name(part_names(path.name)[0]))
    except OSError as error:
        raise Error(f"cannot read {error.filename or model}: {error.strerror}") from error
    return tokenizer_from_gguf(metadata)


def short_name(model: str) -> str:
    """What a response calls the model: its hub name, or its path without the folders above."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model


def _locate(model: str | os.PathLike[str], fetch: Callable[[str], Path]) -> Path:
    name = os.path.expanduser(model)
    path = Path(name).absolute()  # not resolved: links in the hub's cache lead to nameless blobs
    if name and path.is_dir():
        return path
    if path.is_file():
        return path.parent if path.suffix == ".safetensors" else path
    if isinstance(model, str) and hub.is_hub_name(model):
        return fetch(model)
    raise Error(f"no model at {name!r}: give a folder, a .gguf file or a hub name such as {DEFAULT_MODEL}")


def _open_folder(folder: Path, quant: str | None) -> ModelFiles:
    config_path = folder / "config.json"
    if not config_path.is_file():
        remedy = min(folder.glob("*.gguf"), default="a model's folder or a .gguf file")
        raise Error(f"{folder} has no config.json: give {remedy}")
    settings = read_json(config_path)
    config = config_from_json(config_path, settings)
    quantization = quantization_from_json(config_path, settings)
    tensors, naming = read_safetensors(folder), LLADA if settings["model_type"] == "llada" else SAFETENSORS
    if config.encoder:
        checkpoint = roberta_checkpoint(folder, config, tensors, quant)
    else:
        checkpoint = checkpoint_from_safetensors(folder, config, tensors, quant, quantization, naming)
    tokenizer = tokenizer_from_folder(folder)
    stated = read_generation_config(folder, Settings(config_path, settings))
    ends = _known(
        [*tokenizer.end_tokens, *stated_end_tokens(stated, Settings(config_path, settings), tokenizer)],
        checkpoint,
    )
    generation = (
        GenerationSettings()
        if config.bidirectional
        else generation_from_json(stated, config.vocabulary, ends)
    )
    masking = masking_from_json(config_path, settings, config, tokenizer) if config.bidirectional else None
    template = template_from_folder(folder)
    return ModelFiles(checkpoint, tokenizer, template, ends, folder, masking, generation)


def _open_gguf(path: Path, quant: str | None, pre_tokenizer: str | None) -> ModelFiles:
    first = path.with_name(part_names(path.name)[0])
    metadata, tensors = read_gguf(first)
    checkpoint = checkpoint_from_gguf(first, metadata, tensors, quant)
    tokenizer = tokenizer_from_gguf(metadata)
    ends = _known(tokenizer.end_tokens, checkpoint)
    config = checkpoint.config
    masking = masking_from_gguf(first, metadata, config) if config.bidirectional else None
    generation = generation_from_gguf(Settings(first, metadata), config.vocabulary)
    return ModelFiles(
        checkpoint, tokenizer, template_from_gguf(metadata), ends, first, masking, generation, pre_tokenizer
    )


def _known(tokens: Iterable[int], checkpoint: Checkpoint) -> frozenset[int]:
    return frozenset(token for token in tokens if 0 <= token < checkpoint.config.vocabulary)
