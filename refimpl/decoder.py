"""The decoder of Llama, Qwen2, Qwen3, BitNet, LLaDA and Dream, written once for every backend."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from .encoder import encoder, encoder_head, encoder_shapes

Tensor = TypeVar("Tensor")  # [rows, width]: an array, or a recording backend's name for one


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context: int  # the longest sequence that the model was trained on
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]  # [head_dim / 2], with any scaling applied
    tied_head: bool = False  # the output head is the embedding table
    head_norms: bool = False  # Qwen3 normalises each query and key head
    biases: tuple[str, ...] = ()  # the matrices that have one: "query", "key" and "value" in Qwen2, or "head"
    squared_relu: bool = False  # BitNet's gate, in place of SiLU
    sub_norms: bool = False  # BitNet normalises the inputs of "output" and "down"
    input_norm_epsilon: float | None = None  # if set, every projection has a norm of its own
    rotated: bool = False  # the projections are stored in the Hadamard basis
    bidirectional: bool = False  # a mask predictor: its rows are meant to see the whole text
    encoder: bool = False  # RoBERTa, which `encoder.py` describes; it has no RoPE frequencies


class Ops(Protocol[Tensor]):
    """What a decoder is made of. Weights go by name, and the backend knows the step's rows.

    `eager.EagerOps` computes each call at once. The LLVM backend records the calls instead.
    """

    def embed(self, table: str) -> Tensor: ...
    def embed_positions(self, table: str) -> Tensor: ...
    def rms_norm(self, x: Tensor, gain: str, epsilon: float) -> Tensor: ...
    def layer_norm(self, x: Tensor, gain: str, bias: str, epsilon: float) -> Tensor: ...
    def linear(self, x: Tensor, matrix: str) -> Tensor: ...
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...
    def add_bias(self, x: Tensor, bias: str) -> Tensor: ...
    def rope(self, x: Tensor) -> Tensor: ...
    def silu_gate(self, gate: Tensor, up: Tensor) -> Tensor: ...
    def relu2_gate(self, gate: Tensor, up: Tensor) -> Tensor: ...
    def gelu(self, x: Tensor) -> Tensor: ...
    def hadamard(self, x: Tensor) -> Tensor: ...

    def attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the rows' keys and values in the cache, then let each row attend to what it may see."""

    def select(self, x: Tensor) -> Tensor:
        """Keep only the rows that want logits."""


def decoder(ops: Ops[Tensor], config: DecoderConfig) -> tuple[list[Tensor], Tensor]:
    """The hidden states after each layer, and the logits of the rows that want them (spec DECODER-1)."""
    if config.encoder:
        return encoder(ops, config)
    hidden, states = ops.embed("embedding"), []
    for layer in range(config.layers):
        hidden = ops.add(hidden, _self_attention(ops, config, layer, hidden))
        hidden = ops.add(hidden, _gated_mlp(ops, config, layer, hidden))
        states.append(hidden)
    return states, head(ops, config, ops.select(hidden))


def head(ops: Ops[Tensor], config: DecoderConfig, hidden: Tensor) -> Tensor:
    """Logits from the last layer's hidden state."""
    if config.encoder:
        return encoder_head(ops, config, hidden)
    x = ops.rms_norm(hidden, "output_norm", config.norm_epsilon)
    logits = ops.linear(x, "embedding" if config.tied_head else "head")
    return ops.add_bias(logits, "head_bias") if "head" in config.biases else logits


def _self_attention(ops: Ops[Tensor], config: DecoderConfig, layer: int, hidden: Tensor) -> Tensor:
    x = ops.rms_norm(hidden, f"{layer}.attention_norm", config.norm_epsilon)
    query, key, value = _project(ops, config, layer, x, "query", "key", "value")
    if config.head_norms:
        query = ops.rms_norm(query, f"{layer}.query_norm", config.norm_epsilon)
        key = ops.rms_norm(key, f"{layer}.key_norm", config.norm_epsilon)
    mixed = ops.attention(layer, ops.rope(query), ops.rope(key), value)
    if config.sub_norms:
        mixed = ops.rms_norm(mixed, f"{layer}.attention_sub_norm", config.norm_epsilon)
    return _project(ops, config, layer, mixed, "output")[0]


def _gated_mlp(ops: Ops[Tensor], config: DecoderConfig, layer: int, hidden: Tensor) -> Tensor:
    x = ops.rms_norm(hidden, f"{layer}.mlp_norm", config.norm_epsilon)
    gate, up = _project(ops, config, layer, x, "gate", "up")
    gated = ops.relu2_gate(gate, up) if config.squared_relu else ops.silu_gate(gate, up)
    if config.sub_norms:
        gated = ops.rms_norm(gated, f"{layer}.mlp_sub_norm", config.norm_epsilon)
    return _project(ops, config, layer, gated, "down")[0]


def _project(ops: Ops[Tensor], config: DecoderConfig, layer: int, x: Tensor, *names: str) -> list[Tensor]:
    """x times each named matrix. They share one rotation of x, but each may have its own norm and bias."""
    shared = ops.hadamard(x) if config.rotated else x
    epsilon = config.input_norm_epsilon

    def project(name: str) -> Tensor:
        x = shared if epsilon is None else ops.rms_norm(shared, f"{layer}.{name}_input_norm", epsilon)
        y = ops.linear(x, f"{layer}.{name}")
        return ops.add_bias(y, f"{layer}.{name}_bias") if name in config.biases else y

    return [project(name) for name in names]


def weight_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Every weight that `decoder` names (spec DECODER-2). Matrices are [outputs, columns]."""
    if config.encoder:
        return encoder_shapes(config)
    width, queries, keys = config.width, config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "attention_norm": (width,),
        "query": (queries, width),
        "key": (keys, width),
        "value": (keys, width),
        "output": (width, queries),
        "mlp_norm": (width,),
        "gate": (config.mlp_width, width),
        "up": (config.mlp_width, width),
        "down": (width, config.mlp_width),
    }
    layer |= {f"{name}_bias": layer[name][:1] for name in config.biases if name != "head"}
    if config.input_norm_epsilon is not None:
        layer |= {f"{name}_input_norm": shape[1:] for name, shape in layer.items() if len(shape) == 2}
    if config.sub_norms:
        layer |= {"attention_sub_norm": (queries,), "mlp_sub_norm": (config.mlp_width,)}
    if config.head_norms:
        layer |= {"query_norm": (config.head_dim,), "key_norm": (config.head_dim,)}
    return {
        "embedding": (config.vocabulary, width),
        **{f"{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()},
        "output_norm": (width,),
        **({} if config.tied_head else {"head": (config.vocabulary, width)}),
        **({"head_bias": (config.vocabulary,)} if "head" in config.biases else {}),
    }
