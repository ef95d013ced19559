"""Defines what diffusion decoding gives back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass
class DiffusionStats:
    masks: int = 0
    passes: int = 0  # of both paths
    sparse_passes: int = 0
    rows: int = 0  # that went through the layers
    logit_rows: int = 0
    drafted: int = 0
    revised: int = 0  # checks that changed their token
    seconds: float = 0.0


@dataclass(frozen=True)
class Diffused:
    text: str  # of `fill`, the whole text; otherwise what follows the prompt
    tokens: list[int]  # those that replaced masks, up to any end token
    stats: DiffusionStats


class Piece(NamedTuple):
    """Holds one token of a text in the making."""

    text: str  # empty for a mask, and for a token that ends inside a character
    state: Literal["given", "invisible", "draft", "visible", "stable"]
