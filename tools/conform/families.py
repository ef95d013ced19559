"""The kinds of model that the kit runs, with random weights at any size."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...backends.checkpoint import Checkpoint, Format
from ...refimpl.arithmetic import Halves, to_half
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.models.gemma3 import Gemma3Config
from ...refimpl.models.gpt2 import PROJECTIONS, Gpt2Config
from ...refimpl.rope import rope_frequencies
from ...refimpl.weights import Matrix, complex_layout, ternary_layout
from .matrices import FORMATS, random_matrix
from .models import checkpoint_of
from .source import Source


class Family(NamedTuple):
    body: Format  # of the layers' matrices
    ends: Format  # of the embedding and the head
    options: dict[str, Any]  # fields of its config
    reshape: Callable[[DecoderConfig], DecoderConfig] = replace  # sets the fields that follow from its sizes

    @property
    def clause(self) -> str:
        return self.config(context=16).architecture.clause

    def config(
        self,
        context: int,
        vocabulary: int = 50,
        width: int = 32,
        mlp_width: int = 72,
        layers: int = 2,
        kv_heads: int = 2,
        group_size: int = 2,
        head_dim: int = 8,
    ) -> DecoderConfig:
        frequencies = tuple(rope_frequencies(head_dim, 1e4).tolist())
        heads = kv_heads * group_size
        config = DecoderConfig(
            vocabulary, width, layers, heads, kv_heads, head_dim, mlp_width, context, 1e-5, frequencies
        )
        return self.reshape(replace(config, **self.options))

    def checkpoint(self, draw: Source, context: int, vocabulary: int = 50, **sizes: int) -> Checkpoint:
        config = self.config(context, vocabulary, **sizes)
        shapes = weight_shapes(config)
        return checkpoint_of(config, {name: self._weight(draw, name, shapes[name]) for name in shapes})

    def _weight(self, draw: Source, name: str, shape: tuple[int, ...]) -> Matrix:
        if len(shape) == 1:
            return draw.floats(*shape, scale=0.25) + np.float32(name.endswith("norm"))
        return random_matrix(draw, self.ends if name in ("embedding", "head") else self.body, *shape)


def _roberta(config: DecoderConfig) -> DecoderConfig:
    """An encoder's heads must fill its width, so it takes as many as are nearest to that."""
    heads = max(1, config.width // config.head_dim)
    return replace(config, width=heads * config.head_dim, heads=heads, kv_heads=heads, rope_frequencies=())


def _ministral(config: DecoderConfig) -> DecoderConfig:
    """A draft tree reaches across the edge of the first window."""
    return replace(config, windows=_alternating(config, 3, config.context // 2))


def _phi3(config: DecoderConfig) -> DecoderConfig:
    pairs = config.head_dim * 3 // 8
    unrotated = config.head_dim - 2 * pairs
    return replace(config, rope_frequencies=config.rope_frequencies[:pairs], unrotated=unrotated)


def _gpt2(config: DecoderConfig) -> DecoderConfig:
    return replace(Gpt2Config(**vars(config)), rope_frequencies=())


def _gemma3(config: DecoderConfig) -> DecoderConfig:
    config = replace(config, windows=_alternating(config, config.context // 4, 0))
    frequencies = tuple(rope_frequencies(config.head_dim, 100).tolist())
    return Gemma3Config(**vars(config), sliding_rope_frequencies=frequencies, logit_cap=30.0)


def _alternating(config: DecoderConfig, *windows: int) -> tuple[int, ...]:
    return tuple(windows[layer % len(windows)] for layer in range(config.layers))


_Q8_0 = FORMATS["q8_0"]
_GRANITE = {"embedding_scale": 12.0, "attention_scale": 0.02, "residual_scale": 0.263, "logit_divisor": 4.0}
FAMILIES = {
    "llama": Family(FORMATS["q4_0"], FORMATS["q8_0"], {"tied_head": True}),
    "qwen2": Family(FORMATS["q8_0"], FORMATS["q5_1"], {"biases": ("query", "key", "value")}),
    "qwen3": Family(FORMATS["bf16"], FORMATS["f16"], {"head_norms": True}),
    "bitnet": Family(
        ternary_layout(96, scale_type="float32"), FORMATS["f16"], {"squared_relu": True, "sub_norms": True}
    ),
    "complex": Family(complex_layout(32, stages=1, inputs="float"), FORMATS["q8_0"], {"rotated": True}),
    "llada": Family(FORMATS["q8_0"], FORMATS["q8_0"], {"bidirectional": True, "input_norm_epsilon": 1e-6}),
    "roberta": Family(
        FORMATS["q8_0"],
        FORMATS["q8_0"],
        {"tied_head": True, "bidirectional": True, "encoder": True},
        _roberta,
    ),
    "ministral": Family(_Q8_0, _Q8_0, {"attention_factor": 1.25, "query_growth": (0.125, 4)}, _ministral),
    "granite": Family(_Q8_0, _Q8_0, _GRANITE | {"nope_layers": (0,)}),
    "phi3": Family(_Q8_0, _Q8_0, {"attention_factor": 1.1875}, _phi3),
    "gpt2": Family(_Q8_0, _Q8_0, {"tied_head": True, "biases": PROJECTIONS}, _gpt2),
    "gemma3": Family(
        _Q8_0, _Q8_0, {"tied_head": True, "embedding_scale": 5.5, "attention_scale": 0.25}, _gemma3
    ),
}


def random_snapshot(draw: Source, config: DecoderConfig, positions: int) -> Halves:
    """Keys and values that stand for a long text, which the reference would take minutes to read."""
    return to_half(draw.floats(config.layers, 2, positions, config.kv_heads * config.head_dim))
