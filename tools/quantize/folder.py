"""The files of a model's folder that go into its quantised copy beside the weights."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..formats.containers.safetensors import weight_files
from ..formats.model import ModelFiles
from ..formats.quantized import Quantized
from ..formats.text import read_json, reading

CONFIG = "config.json"
# All that transformers or tritspec reads to tokenize, to write a prompt and to end an answer.
COMPANIONS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def source_folder(files: ModelFiles) -> Path:
    return files.path if files.path.is_dir() else files.path.parent


def source_weights(files: ModelFiles) -> list[Path]:
    return weight_files(files.path)


def companion_files(folder: Path) -> list[Path]:
    """List the files that decide a model's answers, other than its weights and its config."""
    return [path for pattern in COMPANIONS for path in sorted(folder.glob(pattern)) if path.is_file()]


def copy_files(paths: Iterable[Path], source: Path, target: Path) -> None:
    """Copy contents and not links, since those in the hub's cache lead to files that it may evict."""
    for path in paths:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        with reading(path):
            original = path.open("rb")
        with original, copy.open("xb") as file:
            shutil.copyfileobj(original, file)


def write_config(source: Path, target: Path, quantized: Quantized) -> None:
    config = read_json(source / CONFIG) | {"quantization_config": quantized.settings()}
    config.pop("transformers_weights", None)  # it names the original's file
    (target / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
