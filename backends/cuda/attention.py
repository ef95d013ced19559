"""Attention in four passes: scores, their maxima, weights, and the mix. Each sum belongs to one thread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...refimpl.attention import View, score_scale
from ..codegen.arithmetic import exp, to_half
from ..codegen.call import Call, Float, FloatPointer, HalfPointer, Int, IntPointer
from ..codegen.vector import F32, Pointer, Value, Variable
from .device import Device, DeviceArray
from .thread import Thread


class Seen(NamedTuple):
    """Where each row's keys and values are, in logical order. A tree needs no mask."""

    slots: DeviceArray  # int32 [rows, the longest length]
    lengths: DeviceArray  # int32 [rows]


def upload_views(
    device: Device, views: Sequence[View], tables: Sequence[NDArray[np.int32]], window: int
) -> Seen:
    """Each view has a table from its own slots to those of the device's arrays. A window of 0 keeps all."""
    seen = [
        np.concatenate([table[:prefix], table[list(branch)]])[-window:]
        for (prefix, branch), table in zip(views, tables, strict=True)
    ]
    lengths = np.array([len(own) for own in seen], np.int32)
    slots = np.zeros((len(views), lengths.max(initial=0)), np.int32)
    for row, own in zip(slots, seen, strict=True):
        row[: len(own)] = own
    return Seen(device.upload(slots), device.upload(lengths))


def attention(
    device: Device,
    queries: DeviceArray,
    keys: DeviceArray,
    values: DeviceArray,
    seen: Seen,
    scale: float | None,
) -> DeviceArray:
    (rows, longest), (_, kv_heads, head_dim) = seen.slots.shape, keys.shape
    heads = queries.shape[1] // head_dim
    scores, maxima = device.empty((rows, heads, longest)), device.empty((rows, heads))
    out = device.empty(queries.shape)
    common = scores, seen.lengths, heads, longest
    scale = float(score_scale(head_dim, scale))
    cache = seen.slots, kv_heads, head_dim
    device.run(Call(_emit_scores, *common, *cache, keys, queries, scale), scores.size)
    device.run(Call(_emit_maxima, *common, maxima), maxima.size)
    device.run(Call(_emit_weights, *common, maxima), scores.size)
    device.run(Call(_emit_mix, *common, *cache, values, out), out.size)
    return out


# Below, a query is one head of one row, so `query // heads` is its row.


def _emit_scores(
    k: Thread,
    scores: FloatPointer,
    lengths: IntPointer,
    heads: Int,
    longest: Int,
    slots: IntPointer,
    kv_heads: Int,
    head_dim: Int,
    keys: HalfPointer,
    queries: FloatPointer,
    scale: Float,
) -> None:
    query, position = k.row_and_column(longest)
    with k.when(position < k.index(lengths[query // heads])):
        slot = slots[query // heads * longest + position]
        key, total = _head(keys, slot, query, heads, kv_heads, head_dim), k.zeros(F32)
        with k.loop(head_dim) as i:
            total += _round_to_half(k, queries[query * head_dim + i]) * k.target.from_half(key[i])
        scores[k.item] = total * scale


def _emit_maxima(
    k: Thread, scores: FloatPointer, lengths: IntPointer, heads: Int, longest: Int, maxima: FloatPointer
) -> None:
    """It may pass over a NaN, whose weight then makes the whole mix a NaN all the same."""
    scores += k.item * longest
    largest = Variable(scores[0])
    with k.loop(lengths[k.item // heads], start=1) as position:
        largest.set(largest.at_least(scores[position]))
    maxima[k.item] = largest


def _emit_weights(
    k: Thread, scores: FloatPointer, lengths: IntPointer, heads: Int, longest: Int, maxima: FloatPointer
) -> None:
    query, position = k.row_and_column(longest)
    with k.when(position < k.index(lengths[query // heads])):
        scores[k.item] = _round_to_half(k, exp(scores[k.item] - maxima[query]))


def _emit_mix(
    k: Thread,
    weights: FloatPointer,
    lengths: IntPointer,
    heads: Int,
    longest: Int,
    slots: IntPointer,
    kv_heads: Int,
    head_dim: Int,
    values: HalfPointer,
    out: FloatPointer,
) -> None:
    query, dimension = k.row_and_column(head_dim)
    mixed, total = k.zeros(F32), k.zeros(F32)
    with k.loop(lengths[query // heads]) as position:
        weight, slot = weights[query * longest + position], slots[query // heads * longest + position]
        mixed += weight * k.target.from_half(_head(values, slot, query, heads, kv_heads, head_dim)[dimension])
        total += weight
    out[k.item] = mixed / total


def _head(
    cache: Pointer, slot: Value, query: Value, heads: Value, kv_heads: Value, head_dim: Value
) -> Pointer:
    """The key or value in `slot` that a query shares with its neighbours."""
    return cache + (cache.k.index(slot) * kv_heads + query % heads // (heads // kv_heads)) * head_dim


def _round_to_half(k: Thread, x: Value) -> Value:
    return k.target.from_half(to_half(k, x))
