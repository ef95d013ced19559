"""The encoder, the decoder's ternary options and the remaining formulas, against their textbook forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
from test_ref_decoder import PLAIN, TOKENS, random_weights
from test_ref_linear import EVERY_LAYOUT, random_case

from tritspec.refimpl.decoder import decoder
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.kv import KVCache, chain
from tritspec.refimpl.sampling import candidates, penalize
from tritspec.refimpl.ternary import add_subtract, round_absmean
from tritspec.refimpl.weights import dequantize

ROWS = len(TOKENS)
HALF_ROUNDING = 5e-3  # of logits, from attention's float16 keys, values and weights


def logits_and_weights(config, visible=0):
    weights = random_weights(config)
    rows = [row._replace(visible=visible) if visible else row for row in chain(TOKENS, logits=ROWS)]
    _, logits = decoder(EagerOps(config, weights, KVCache(16), rows), config)
    return logits, {name: weight.astype(np.float64) for name, weight in weights.items()}


def attend(queries, keys, values, head_dim, mask):
    q, k, v = (x.reshape(ROWS, -1, head_dim).swapaxes(0, 1) for x in (queries, keys, values))
    shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(head_dim)) * mask
    return (shares @ v / shares.sum(axis=-1, keepdims=True)).swapaxes(0, 1).reshape(ROWS, -1)


def test_the_encoder_is_robertas():
    config = replace(PLAIN, kv_heads=4, head_dim=10, rope_frequencies=(), encoder=True, bidirectional=True)
    logits, w = logits_and_weights(config, visible=ROWS)

    def affine(x, name):
        return x @ w[name].T + w[f"{name}_bias"]

    def norm(x, name):
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + config.norm_epsilon)
        return (x - x.mean(axis=-1, keepdims=True)) / deviation * w[f"{name}_norm"] + w[f"{name}_norm_bias"]

    def gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    h = norm(w["embedding"][TOKENS] + w["embedding_bias"] + w["positions"][:ROWS], "embedding")
    for i in range(config.layers):
        mixed = attend(*(affine(h, f"{i}.{name}") for name in ("query", "key", "value")), 10, mask=1)
        h = norm(h + affine(mixed, f"{i}.output"), f"{i}.attention")
        h = norm(h + affine(gelu(affine(h, f"{i}.up")), f"{i}.down"), f"{i}.mlp")
    expected = affine(norm(gelu(affine(h, "transform")), "output"), "head")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=HALF_ROUNDING)


def test_the_decoders_ternary_options_are_bitnets_in_a_rotated_basis():
    sizes = {"width": 64, "mlp_width": 64, "kv_heads": 4, "head_dim": 16, "rope_frequencies": (0.0,) * 8}
    config = replace(PLAIN, **sizes, squared_relu=True, sub_norms=True, input_norm_epsilon=0.5, rotated=True)
    logits, w = logits_and_weights(config)
    rotation = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8

    def norm(x, name, epsilon=config.norm_epsilon):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon) * w[f"{name}_norm"]

    def project(x, name):
        return norm(x @ rotation, f"{name}_input", epsilon=0.5) @ w[name].T

    h = w["embedding"][TOKENS]
    for i in range(config.layers):
        x = norm(h, f"{i}.attention")
        mixed = attend(*(project(x, f"{i}.{name}") for name in ("query", "key", "value")), 16, np.tri(ROWS))
        h = h + project(norm(mixed, f"{i}.attention_sub"), f"{i}.output")
        x = norm(h, f"{i}.mlp")
        gated = np.maximum(project(x, f"{i}.gate"), 0) ** 2 * project(x, f"{i}.up")
        h = h + project(norm(gated, f"{i}.mlp_sub"), f"{i}.down")
    np.testing.assert_allclose(logits, norm(h, "output") @ w["head"].T, rtol=0, atol=HALF_ROUNDING)


@pytest.mark.parametrize("layout", EVERY_LAYOUT.values(), ids=EVERY_LAYOUT)
def test_a_matrixs_values_are_its_planes_formula(layout):
    _, matrix = random_case(layout)
    columns = np.arange(matrix.shape[1])

    def spread(part, width):
        return 1.0 if part is None else part.astype(np.float64)[:, columns // width]

    terms = []
    for plane in matrix.planes:
        values = np.array(layout.table)[plane.codes] if layout.table else plane.codes
        terms.append(spread(plane.scales, layout.group) * spread(plane.sub_scales, layout.sub_group) * values)
        if layout.offset:
            terms.append(
                spread(plane.offset_scales, layout.group) * spread(plane.sub_offsets, layout.sub_group)
            )
    assert (np.abs(dequantize(matrix) - sum(terms)) <= 2**-22 * sum(map(np.abs, terms))).all()


def test_add_subtract_is_a_dot_product():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 1000), np.float32)
    trits = rng.integers(-1, 2, (5, 1000), np.int8)
    np.testing.assert_allclose(add_subtract(x, trits), x.astype(np.float64) @ trits.T, rtol=0, atol=2e-5)


def test_round_absmean_takes_the_nearest_multiple_of_the_mean_size():
    weights = np.random.default_rng(0).standard_normal((30, 70), np.float32)
    mean = math.fsum(np.abs(weights).flat) / weights.size
    nearest = np.abs(weights[..., None] - mean * np.array([-1, 0, 1])).argmin(axis=-1) - 1
    trits, scale = round_absmean(weights)
    assert scale == np.float32(mean)
    assert trits.tolist() == nearest.tolist()


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 0.9, 0), (40, 0.7, 0), (0, 1, 0.05), (200, 0.95, 0.1)]
)
def test_the_filters_keep_what_they_would_of_the_softmax(top_k, top_p, min_p):
    logits = 2 * np.random.default_rng(0).standard_normal(1000, np.float32)
    ranking = np.argsort(-logits)[: top_k or None]
    shares = np.exp(logits[ranking].astype(np.float64))
    shares /= shares.sum()
    kept = (np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])
    assert 1 < kept.sum() < len(ranking)
    assert candidates(logits, top_k, top_p, min_p).tolist() == sorted(ranking[kept])


def test_penalties_are_those_of_ctrl_and_of_openai():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(60, np.float32)
    prompt = rng.integers(60, size=20).tolist()
    output = rng.integers(60, size=40).tolist()
    counts = np.bincount(output, minlength=60)
    seen = np.isin(range(60), prompt + output)
    expected = logits * 1.3 ** (-np.sign(logits, dtype=np.float64) * seen) - 0.2 * counts - 0.7 * (counts > 0)
    got = penalize(logits, prompt, output, repetition=1.3, presence=0.7, frequency=0.2)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6)
