from dataclasses import replace

import numpy as np
import pytest

from tritspec.refimpl.decoder import DecoderConfig, decoder, weight_shapes
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.kv import KVCache, Row, chain
from tritspec.refimpl.weights import quantize_q4_0
from tritspec.tools.conform.compare import assert_same_bits

PLAIN = DecoderConfig(
    vocabulary=50,
    width=40,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=6,
    mlp_width=33,
    context=16,
    norm_epsilon=1e-5,
    rope_frequencies=(1.0, 0.1, 0.01),
)
FULL = replace(PLAIN, tied_head=True, head_norms=True, biases=("query", "key", "value", "output", "down"))
TOKENS = [3, 14, 15, 9, 26, 5, 35]


def random_weights(config, store=np.asarray):
    rng = np.random.default_rng(0)
    return {
        name: store(rng.standard_normal(shape, np.float32) / shape[1] ** 0.5)
        if len(shape) == 2
        else rng.uniform(0.5, 1.5, shape).astype(np.float32)
        for name, shape in weight_shapes(config).items()
    }


QUANTIZED = random_weights(FULL, quantize_q4_0)


def step(cache, rows):
    return decoder(EagerOps(FULL, QUANTIZED, cache, rows), FULL)[1]


def alone(tokens):
    return step(KVCache(16), chain(tokens, logits=len(tokens)))


def textbook(config, weights):
    """The logits of TOKENS in float64, with a causal mask and no cache."""
    weights, n = {name: weight.astype(np.float64) for name, weight in weights.items()}, len(TOKENS)
    turns = np.exp(1j * np.outer(range(n), config.rope_frequencies))[:, None]

    def norm(x, name):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + config.norm_epsilon) * weights[name]

    def project(x, name):
        return x @ weights[name].T + weights.get(f"{name}_bias", 0)

    def heads(x, name, rotated):
        x = project(x, name).reshape(n, -1, config.head_dim)
        if rotated:
            real, imaginary = np.split(norm(x, f"{name}_norm") if config.head_norms else x, 2, axis=-1)
            x = ((real + 1j * imaginary) * turns).view(np.float64)
        return x.repeat(config.heads // x.shape[1], axis=1).swapaxes(0, 1)

    h = weights["embedding"][TOKENS]
    for i in range(config.layers):
        x = norm(h, f"{i}.attention_norm")
        q, k, v = (heads(x, f"{i}.{name}", name != "value") for name in ("query", "key", "value"))
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / config.head_dim**0.5))
        mixed = shares @ v / shares.sum(axis=-1, keepdims=True)
        h = h + project(mixed.swapaxes(0, 1).reshape(n, -1), f"{i}.output")
        x = norm(h, f"{i}.mlp_norm")
        gate = project(x, f"{i}.gate")
        h = h + project(gate / (1 + np.exp(-gate)) * project(x, f"{i}.up"), f"{i}.down")
    return project(norm(h, "output_norm"), "embedding" if config.tied_head else "head")


@pytest.mark.parametrize("config", [PLAIN, FULL], ids=["plain", "full"])
def test_dense_logits_are_within_attentions_float16_rounding_of_the_textbook(config):
    weights = random_weights(config)
    _, logits = decoder(EagerOps(config, weights, KVCache(16), chain(TOKENS, logits=7)), config)
    np.testing.assert_allclose(logits, textbook(config, weights), rtol=0, atol=5e-3)


@pytest.mark.parametrize("config", [PLAIN, FULL], ids=["plain", "full"])
def test_the_decoder_reads_every_listed_weight(config):
    read = set()

    class Watched(dict):
        def __getitem__(self, name):
            read.add(name)
            return super().__getitem__(name)

    decoder(EagerOps(config, Watched(random_weights(config)), KVCache(16), chain([1])), config)
    assert read == set(weight_shapes(config))


@pytest.mark.parametrize("size", [1, 3])
def test_chunking_changes_no_bit(size):
    cache, logits = KVCache(16), []
    for start in range(0, len(TOKENS), size):
        chunk = TOKENS[start : start + size]
        logits.append(step(cache, chain(chunk, logits=size)))
        cache.commit(0, range(len(chunk)))
    assert_same_bits(np.concatenate(logits), alone(TOKENS))


def test_batching_changes_no_bit():
    first, second = chain(TOKENS, 0, logits=7), chain(TOKENS[::-1], 1, logits=7)
    logits = step(KVCache(16), [row for pair in zip(first, second, strict=True) for row in pair])
    assert_same_bits(logits[0::2], alone(TOKENS))
    assert_same_bits(logits[1::2], alone(TOKENS[::-1]))


def test_a_path_through_a_tree_gets_the_bits_of_plain_text():
    cache, expected = KVCache(16), alone(TOKENS[:4])
    tree = [(3, -1), (40, 0), (14, 0), (41, 1), (15, 2)]
    logits = step(cache, [Row(token, parent=parent, logits=True) for token, parent in tree])
    assert_same_bits(logits[[0, 2, 4]], expected[:3])
    cache.commit(0, [0, 2, 4])
    assert_same_bits(step(cache, chain([9])), expected[3:])
