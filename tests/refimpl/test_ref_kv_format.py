"""The q8 format of keys and values, against its definition in float64."""

import numpy as np
import pytest

from tritspec import Error
from tritspec.refimpl.attention import View, attention
from tritspec.refimpl.hadamard import hadamard
from tritspec.refimpl.kv import KVCache, Row
from tritspec.refimpl.kv_format import quantize_heads, rotated_heads, round_heads
from tritspec.refimpl.state import KeysAndValues


def test_every_float16_is_rounded_to_the_nearest_of_its_heads_codes_once_and_for_all():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = halves[np.isfinite(halves)]
    heads = np.stack([finite, finite / 3, -finite / 50], axis=1)
    codes, scales = quantize_heads(heads)
    exact, steps = heads.astype(np.float64), scales.astype(np.float64)[:, None]
    rounded = round_heads(heads, "q8")

    assert (np.frexp(steps)[0] == 0.5).all()
    assert ((np.abs(codes[:, :1]) >= 64) | (steps == 2.0**-24)).all()
    assert (rounded == codes * steps).all()
    assert (np.abs(rounded - exact) <= np.where(np.abs(codes) == 127, steps, steps / 2)).all()
    assert round_heads(rounded, "q8").tobytes() == rounded.tobytes()


def test_a_nan_takes_its_whole_head_and_an_infinity_is_clamped():
    rounded = round_heads(np.float32([[1, np.nan], [-np.inf, 1]]), "q8")
    np.testing.assert_array_equal(rounded, [[np.nan, np.nan], [-127 * 512, 0]])


def test_the_rotation_keeps_an_outlier_from_drowning_the_rest_of_a_key():
    queries, keys, values = np.random.default_rng(0).normal(size=(3, 40, 64)).astype(np.float32)
    keys[:, 5] += 100
    scores = queries.astype(np.float64) @ keys.T / 8
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    textbook = weights @ values / weights.sum(axis=1, keepdims=True)

    def error(queries, keys):
        cached = (part[:, None].astype(np.float16) for part in (keys, values))
        return np.std(attention(queries, *cached, [View(40)] * 40, kv="q8") - textbook) / np.std(textbook)

    rotated = error(*(rotated_heads(hadamard, x, KeysAndValues(1, 64, kv="q8")) for x in (queries, keys)))
    assert rotated < 0.05 < 0.2 < error(queries, keys)


def test_a_q8_cache_refuses_the_snapshot_of_a_float16_one():
    plain, small = (KVCache(4, states={0: KeysAndValues(1, 2, kv=kv)}) for kv in ("f16", "q8"))
    for cache in plain, small:
        cache.place([Row(0)])
        cache.write(0, 0, np.float32([100, 0.25]), np.float32([1, 2]))
        cache.commit(0, [0])
    with pytest.raises(Error, match="not of a q8 cache"):
        small.restore(0, plain.snapshot(0))
    assert small.snapshot(0).ravel().tolist() == [100, 0, 1, 2]
