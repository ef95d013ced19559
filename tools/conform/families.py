"""The kinds of model that the kit runs, with random weights at any size."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...backends.checkpoint import Checkpoint, Format
from ...refimpl.arithmetic import Halves, to_half
from ...refimpl.decoder import DecoderConfig, weight_shapes
from ...refimpl.rope import rope_frequencies
from ...refimpl.weights import Matrix, complex_layout, ternary_layout
from .matrices import FORMATS, random_matrix
from .models import checkpoint_of
from .source import Source


class Family(NamedTuple):
    body: Format  # of the layers' matrices
    ends: Format  # of the embedding and the head
    options: dict[str, Any]  # fields of its `DecoderConfig`

    @property
    def clause(self) -> str:
        return "ENCODER-1" if self.options.get("encoder") else "DECODER-1"

    def checkpoint(
        self,
        draw: Source,
        context: int,
        vocabulary: int = 50,
        width: int = 32,
        mlp_width: int = 72,
        layers: int = 2,
        kv_heads: int = 2,
        group_size: int = 2,
        head_dim: int = 8,
    ) -> Checkpoint:
        """An encoder's heads must fill its width, so it takes as many as are nearest to that."""
        frequencies = tuple(rope_frequencies(head_dim, 1e4).tolist())
        heads = kv_heads * group_size
        config = DecoderConfig(
            vocabulary, width, layers, heads, kv_heads, head_dim, mlp_width, context, 1e-5, frequencies
        )
        config = replace(config, **self.options)
        if config.encoder:
            heads = max(1, width // head_dim)
            config = replace(config, width=heads * head_dim, heads=heads, kv_heads=heads, rope_frequencies=())
        shapes = weight_shapes(config)
        return checkpoint_of(config, {name: self._weight(draw, name, shapes[name]) for name in shapes})

    def _weight(self, draw: Source, name: str, shape: tuple[int, ...]) -> Matrix:
        if len(shape) == 1:
            return draw.floats(*shape, scale=0.25) + np.float32(name.endswith("norm"))
        return random_matrix(draw, self.ends if name in ("embedding", "head") else self.body, *shape)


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
        FORMATS["q8_0"], FORMATS["q8_0"], {"tied_head": True, "bidirectional": True, "encoder": True}
    ),
}


def random_snapshot(draw: Source, config: DecoderConfig, positions: int) -> Halves:
    """Keys and values that stand for a long text, which the reference would take minutes to read."""
    return to_half(draw.floats(config.layers, 2, positions, config.kv_heads * config.head_dim))
