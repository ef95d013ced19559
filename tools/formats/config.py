"""A model's sizes, from config.json or GGUF metadata. Native code trusts them, so each is checked here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...refimpl.decoder import DecoderConfig
from ...refimpl.errors import Error
from ...refimpl.rope import Frequencies, llama3_frequencies, rope_frequencies

FAMILIES = ("llama", "qwen2", "qwen3")
ATTENTION, MLP = ("query", "key", "value", "output"), ("gate", "up", "down")

# Each size's key in config.json, its key in GGUF, and its largest value.
SIZES = {
    "vocabulary": ("vocab_size", "vocab_size", 2**20),
    "width": ("hidden_size", "embedding_length", 2**15),
    "layers": ("num_hidden_layers", "block_count", 2**9),
    "heads": ("num_attention_heads", "attention.head_count", 2**9),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv", 2**9),
    "head_dim": ("head_dim", "attention.key_length", 2**9),
    "mlp_width": ("intermediate_size", "feed_forward_length", 2**17),
    "context": ("max_position_embeddings", "context_length", 2**24),
}


@dataclass(frozen=True)
class _Settings:
    """Keys from a file, where null means absent."""

    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, limit: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= limit:
            raise self.invalid(key, value, f"a whole number from 1 to {limit}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self.invalid(key, value, "a positive number")
        return float(value)

    def choice(self, key: str, supported: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            raise self.unsupported(key, value, f"use a model with {' or '.join(map(repr, supported))}")
        return value

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.unsupported(key, self.get(key), "use a model without it")

    def invalid(self, key: str, value: Any, wanted: str) -> Error:
        found = "missing" if value is None else f"{value!r:.60}"
        return Error(f"{self.path}: {key} is {found}, and must be {wanted}")

    def unsupported(self, key: str, value: Any, remedy: str) -> Error:
        return Error(f"{self.path}: {key} = {value!r:.60} is not supported; {remedy}")


def config_from_json(path: Path, values: Mapping[str, Any]) -> DecoderConfig:
    """Read config.json as transformers 4 or 5 wrote it, with transformers' defaults."""
    settings = _Settings(path, values)
    family = settings.choice("model_type", FAMILIES)
    settings.choice("hidden_act", ("silu", "swish"), "silu")
    settings.forbid("quantization_config", "num_experts", "num_local_experts")
    defaults = {"context": 2048 if family == "llama" else 32768}
    if family == "qwen3":
        defaults["head_dim"] = 128
    sizes = _sizes(settings, {name: keys[0] for name, keys in SIZES.items()}, defaults)
    if family == "llama" or _has_sliding_layers(settings, sizes["layers"]):
        _refuse_window(settings, "sliding_window", sizes["context"], None if family == "llama" else 4096)

    biases: tuple[str, ...] = ATTENTION if settings.get("attention_bias") else ()
    if family == "qwen2":
        biases = ("query", "key", "value")
    if family == "llama" and settings.get("mlp_bias"):
        biases += MLP
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rope_frequencies=tuple(_json_frequencies(settings, sizes["head_dim"], sizes["context"]).tolist()),
        tied_head=bool(settings.get("tie_word_embeddings")),
        head_norms=family == "qwen3",
        biases=biases,
    )


def config_from_gguf(path: Path, metadata: Mapping[str, Any], embedding_rows: int) -> DecoderConfig:
    """Read the keys with llama.cpp's defaults. Biases, tying and Llama 3's scaling show only in tensors."""
    settings = _Settings(path, metadata)
    family = settings.choice("general.architecture", FAMILIES)
    settings.forbid(f"{family}.expert_count")
    keys = {name: f"{family}.{keys[1]}" for name, keys in SIZES.items()}
    sizes = _sizes(_Settings(path, {**metadata, keys["vocabulary"]: embedding_rows}), keys, {})
    head_dim = sizes["head_dim"]
    _refuse_window(settings, f"{family}.attention.sliding_window", sizes["context"], None)
    for key, supported in {
        "attention.causal": True,
        "attention.value_length": head_dim,
        "rope.dimension_count": head_dim,
        "rope.scaling.attn_factor": 1,
    }.items():
        settings.choice(f"{family}.{key}", (supported,), supported)

    frequencies = rope_frequencies(head_dim, settings.number(f"{family}.rope.freq_base", 10000))
    if settings.choice(f"{family}.rope.scaling.type", ("none", "linear"), "linear") == "linear":
        factors = (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear")  # 0 means no scaling
        frequencies /= next((settings.number(key) for key in factors if settings.get(key)), 1)
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number(f"{family}.attention.layer_norm_rms_epsilon"),
        rope_frequencies=tuple(frequencies.tolist()),
        head_norms=family == "qwen3",
    )


def _sizes(settings: _Settings, keys: Mapping[str, str], defaults: Mapping[str, int]) -> dict[str, Any]:
    def size(name: str) -> int:
        return settings.size(keys[name], SIZES[name][2], defaults.get(name))

    defaults = {"kv_heads": size("heads"), "head_dim": size("width") // size("heads"), **defaults}
    sizes = {name: size(name) for name in SIZES}
    if sizes["heads"] % sizes["kv_heads"]:
        raise settings.invalid(keys["kv_heads"], sizes["kv_heads"], f"a divisor of {sizes['heads']} heads")
    if sizes["head_dim"] % 2:
        raise settings.invalid(keys["head_dim"], sizes["head_dim"], "even")
    return sizes


def _has_sliding_layers(settings: _Settings, layers: int) -> bool:
    """Qwen lists a window that is usually switched off."""
    if not settings.get("use_sliding_window"):
        return False
    if kinds := settings.get("layer_types"):
        return bool(kinds != ["full_attention"] * layers)
    first_sliding = settings.get("max_window_layers", 28)
    return not (isinstance(first_sliding, int) and first_sliding >= layers)


def _refuse_window(settings: _Settings, key: str, context: int, default: int | None) -> None:
    window = settings.values.get(key, default)
    if window and not (isinstance(window, int) and window >= context):
        raise settings.unsupported(key, window, "use a model that attends to its whole context")


def _json_frequencies(settings: _Settings, head_dim: int, context: int) -> Frequencies:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    nested = settings.get(key, {})
    if isinstance(nested, dict):
        nested = nested.get("full_attention", nested)  # version 5 may list them by layer type
    if not isinstance(nested, dict):
        raise settings.invalid(key, nested, "an object")
    rope = _Settings(settings.path, {**settings.values, **nested})
    rope.choice("partial_rotary_factor", (1,), 1)
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), nested.get("type", "default"))
    frequencies = rope_frequencies(head_dim, rope.number("rope_theta", 10000))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", high, "above low_freq_factor")
    original_context = rope.size("original_max_position_embeddings", SIZES["context"][2], context)
    return llama3_frequencies(frequencies, rope.number("factor"), low, high, original_context)
