"""Reads the prompts to benchmark on, by task."""

import json
from collections import defaultdict
from pathlib import Path

from ....refimpl.errors import Error
from ...formats.text import read_text

DEFAULT_WORKLOAD = Path(__file__).with_name("workload.jsonl")

# Spec-Bench reports MT-Bench's eight categories as one task.
CHAT = frozenset(["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"])


def read_workload(path: Path, limit: int | None = None) -> dict[str, list[str]]:
    """Read JSON Lines with a `category` and `turns`, of which the first is used. `limit` thins each task."""
    tasks: dict[str, list[str]] = defaultdict(list)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as reason:
            raise Error(f"line {number} of {path} is not JSON ({reason}): give one object a line") from None
        match row:
            case {"turns": [str(prompt), *_]} if prompt.strip():
                category = str(row.get("category") or "all")
                tasks["chat" if category in CHAT else category].append(prompt)
            case _:
                raise Error(
                    f'line {number} of {path} has no prompt: give {{"category": "qa", "turns": ["Why?"]}}'
                )
    if not tasks:
        raise Error(f"{path} holds no prompts: give one JSON object a line")
    return {
        task: _thinned(prompts, min(limit or len(prompts), len(prompts))) for task, prompts in tasks.items()
    }


def _thinned(prompts: list[str], count: int) -> list[str]:
    return [prompts[(2 * i + 1) * len(prompts) // (2 * count)] for i in range(count)]
