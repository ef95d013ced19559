"""A model as backends receive it: sizes now, and weights a few rows at a time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..refimpl.decoder import DecoderConfig
from ..refimpl.weights import Layout, Matrix

Format = Layout | np.dtype[Any]  # a dense weight is float32, float16 or bfloat16

# (what is being done, how much of it is done, how much there is)
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """The `Progress` of a caller who does not watch."""


@dataclass(frozen=True)
class StoredTensor:
    """A weight that is read on demand, so that no model is ever held whole in a wider form."""

    shape: tuple[int, ...]  # [outputs, columns], or [width] for a gain or a bias, which is float32
    format: Format
    read: Callable[[int, int], Matrix]  # rows start to stop - 1; several threads may call it at once
    whole: bool = False  # its rows depend on each other, so `read` must be asked for all of them


@dataclass(frozen=True)
class Checkpoint:
    config: DecoderConfig
    tensors: Mapping[str, StoredTensor]  # exactly the names and shapes of `weight_shapes(config)`
    fingerprint: str | None = None  # changes whenever the weights do; without one they are not cached

    @property
    def weight_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())
