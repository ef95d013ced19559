"""The two kinds of state that a model keeps for a sequence (spec KV-8)."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple


class KeysAndValues(NamedTuple):
    """Describes an attention layer's state: a float16 key and value for each position."""

    kv_heads: int
    head_dim: int
    window: int = 0  # if set, only so many of the last positions are ever read


class Recurrent(NamedTuple):
    """Describes a float32 array that starts as zeros, and that each token replaces. It cannot be cut back."""

    shape: tuple[int, ...]


# An attention layer's state goes by the layer's number, and a recurrent one by a name.
States = Mapping[int | str, KeysAndValues | Recurrent]


def recurs(states: States) -> bool:
    """Say whether any of a model's states is recurrent."""
    return any(isinstance(state, Recurrent) for state in states.values())


def forgets(states: States) -> bool:
    """Say whether a cache may lose what a shorter text would need (spec KV-9).

    >>> forgets({0: KeysAndValues(2, 64)}), forgets({0: KeysAndValues(2, 64, window=512)})
    (False, True)
    """
    return any(isinstance(state, Recurrent) or state.window for state in states.values())


def position_bytes(states: States) -> int:
    """Count what one more position of a long text adds to a sequence's state.

    >>> position_bytes({0: KeysAndValues(2, 64), 1: KeysAndValues(2, 64, 512), "2.memory": Recurrent((8,))})
    512
    """
    full = [state for state in states.values() if isinstance(state, KeysAndValues) and not state.window]
    return sum(4 * state.kv_heads * state.head_dim for state in full)


def step_bytes(states: States, depth: int) -> int:
    """Count the state that one row reads after `depth` positions.

    >>> step_bytes({0: KeysAndValues(2, 64, window=4), "1.memory": Recurrent((8,))}, depth=100)
    2080
    """
    return sum(
        4 * prod(state.shape)
        if isinstance(state, Recurrent)
        else 4 * state.kv_heads * state.head_dim * min(depth, state.window or depth)
        for state in states.values()
    )
