"""A model's sizes, from config.json or GGUF metadata. Native code trusts them, so each is checked here."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...refimpl.decoder import DecoderConfig
from ...refimpl.errors import Error
from ...refimpl.rope import Frequencies, llama3_frequencies, rope_frequencies
from .bitnet import BitNet
from .quantized import METHOD, Quantized
from .settings import Settings

Quantization = BitNet | Quantized

FAMILIES = ("llama", "qwen2", "qwen3", "bitnet")
JSON_PREDICTORS, GGUF_PREDICTORS = ("roberta", "llada", "Dream"), ("llada", "dream")
BITNET_2B = ("bitnet-b1.58", "bitnet-25")  # bitnet.cpp's architectures; llama.cpp's "bitnet" has SiLU
ATTENTION, MLP = ("query", "key", "value", "output"), ("gate", "up", "down")
MASKED_LM, UNUSED_POSITIONS = "RobertaForMaskedLM", 2  # the first rows of its table of positions
MAX_VOCABULARY = 2**20

# Each size's key in config.json, its key in GGUF, and its largest value.
SIZES = {
    "vocabulary": ("vocab_size", "vocab_size", MAX_VOCABULARY),
    "width": ("hidden_size", "embedding_length", 2**15),
    "layers": ("num_hidden_layers", "block_count", 2**9),
    "heads": ("num_attention_heads", "attention.head_count", 2**9),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv", 2**9),
    "head_dim": ("head_dim", "attention.key_length", 2**9),
    "mlp_width": ("intermediate_size", "feed_forward_length", 2**17),
    "context": ("max_position_embeddings", "context_length", 2**24),
}
LLADA_SIZES = {
    "vocabulary": "embedding_size",
    "width": "d_model",
    "layers": "n_layers",
    "heads": "n_heads",
    "kv_heads": "n_kv_heads",
    "head_dim": "head_dim",
    "mlp_width": "mlp_hidden_size",
    "context": "max_sequence_length",
}


def require_kind(path: Path, config: DecoderConfig, mask_predictor: bool) -> None:
    if config.bidirectional and not mask_predictor:
        raise Error(f"{path} is a mask predictor, which does not write left to right: use `tritspec diffuse`")
    if mask_predictor and not config.bidirectional:
        raise Error(
            f"{path} writes left to right, and cannot fill masks: use `tritspec generate`,"
            " or a RoBERTa, LLaDA or Dream model"
        )


def config_from_json(path: Path, values: Mapping[str, Any]) -> DecoderConfig:
    """Read config.json as transformers 4 or 5 wrote it, with transformers' defaults."""
    settings = Settings(path, values)
    family = settings.choice("model_type", FAMILIES + JSON_PREDICTORS)
    if family in JSON_PREDICTORS:
        settings.forbid("quantization_config")
    if family == "Dream":  # Qwen2, trained on with no causal mask
        return replace(config_from_json(path, {**values, "model_type": "qwen2"}), bidirectional=True)
    if family in JSON_PREDICTORS:
        return _llada_config(settings) if family == "llada" else _roberta_config(settings)
    activation = settings.choice(
        "hidden_act", ("silu", "swish", "relu2"), "relu2" if family == "bitnet" else "silu"
    )
    settings.forbid("num_experts", "num_local_experts")
    defaults = {"context": 32768 if family.startswith("qwen") else 2048}
    if family == "bitnet":
        settings = Settings(path, {"rms_norm_eps": 1e-5, "rope_theta": 500_000, **values})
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
    config = DecoderConfig(
        **sizes,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rope_frequencies=tuple(_json_frequencies(settings, sizes["head_dim"], sizes["context"]).tolist()),
        tied_head=bool(settings.get("tie_word_embeddings")),
        head_norms=family == "qwen3",
        biases=biases,
        squared_relu=activation == "relu2",
        sub_norms=family == "bitnet",
    )
    quantization = quantization_from_json(path, values)
    return quantization.configure(config) if quantization else config


def _llada_config(settings: Settings) -> DecoderConfig:
    """A Llama, under the names of OLMo's code. That has many options, which LLaDA leaves off."""
    for key, supported in {
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "layer_norm_with_affine": True,
        "rope": True,
        "block_group_size": 1,
    }.items():
        settings.choice(key, (supported,), supported)
    settings.forbid("include_bias", "include_qkv_bias", "bias_for_layer_norm", "alibi", "clip_qkv")
    settings.forbid("attention_layer_norm", "input_emb_norm", "scale_logits", "multi_query_attention")
    settings.forbid("num_experts")
    sizes = _sizes(settings, LLADA_SIZES, {"vocabulary": settings.get("vocab_size")})
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number("rms_norm_eps", 1e-5),
        rope_frequencies=tuple(_json_frequencies(settings, sizes["head_dim"], sizes["context"]).tolist()),
        tied_head=bool(settings.get("weight_tying")),
        bidirectional=True,
    )


def _roberta_config(settings: Settings) -> DecoderConfig:
    settings.choice("hidden_act", ("gelu",), "gelu")
    settings.choice("position_embedding_type", ("absolute",), "absolute")
    settings.choice("pad_token_id", (1,), 1)  # transformers numbers the positions from this id + 1
    settings.forbid("is_decoder", "add_cross_attention", "head_dim", "num_key_value_heads")
    if (heads := settings.get("architectures", [MASKED_LM])) != [MASKED_LM]:
        raise settings.unsupported("architectures", heads, f"only {MASKED_LM} can fill masks")
    sizes = _sizes(settings, {name: keys[0] for name, keys in SIZES.items()}, {})
    if sizes["width"] % sizes["heads"]:
        raise settings.invalid("num_attention_heads", sizes["heads"], f"a divisor of {sizes['width']}")
    if sizes["context"] <= UNUSED_POSITIONS:
        raise settings.invalid("max_position_embeddings", sizes["context"], f"above {UNUSED_POSITIONS}")
    return DecoderConfig(
        **sizes | {"context": sizes["context"] - UNUSED_POSITIONS},
        norm_epsilon=settings.number("layer_norm_eps", 1e-12),
        rope_frequencies=(),
        tied_head=bool(settings.get("tie_word_embeddings", True)),
        bidirectional=True,
        encoder=True,
    )


def quantization_from_json(path: Path, values: Mapping[str, Any]) -> Quantization | None:
    if not (nested := values.get("quantization_config")):
        return None
    if not isinstance(nested, dict) or nested.get("quant_method") not in ("bitnet", METHOD):
        remedy = "use a dense model, a BitNet model or one from `tritspec quantize`"
        raise Settings(path, values).unsupported("quantization_config", nested, remedy)
    return (Quantized if nested["quant_method"] == METHOD else BitNet).from_settings(Settings(path, nested))


def config_from_gguf(path: Path, metadata: Mapping[str, Any], embedding_rows: int) -> DecoderConfig:
    """Read the keys with llama.cpp's defaults. Biases, tying and Llama 3's scaling show only in tensors."""
    settings = Settings(path, metadata)
    family = settings.choice("general.architecture", FAMILIES + BITNET_2B + GGUF_PREDICTORS)
    for key in metadata:
        if key.startswith("prism.hadamard."):
            raise settings.unsupported(key, metadata[key], "use a file that needs no such Hadamard transform")
    settings.forbid(f"{family}.expert_count")
    keys = {name: f"{family}.{keys[1]}" for name, keys in SIZES.items()}
    sizes = _sizes(Settings(path, {**metadata, keys["vocabulary"]: embedding_rows}), keys, {})
    head_dim = sizes["head_dim"]
    _refuse_window(settings, f"{family}.attention.sliding_window", sizes["context"], None)
    for key, supported in {
        "attention.causal": family not in GGUF_PREDICTORS,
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
        squared_relu=family in BITNET_2B,
        sub_norms=family.startswith("bitnet"),
        bidirectional=family in GGUF_PREDICTORS,
    )


def _sizes(settings: Settings, keys: Mapping[str, str], defaults: Mapping[str, int]) -> dict[str, Any]:
    def size(name: str) -> int:
        return settings.size(keys[name], SIZES[name][2], defaults.get(name))

    defaults = {"kv_heads": size("heads"), "head_dim": size("width") // size("heads"), **defaults}
    sizes = {name: size(name) for name in SIZES}
    if sizes["heads"] % sizes["kv_heads"]:
        raise settings.invalid(keys["kv_heads"], sizes["kv_heads"], f"a divisor of {sizes['heads']} heads")
    if sizes["head_dim"] % 2:
        raise settings.invalid(keys["head_dim"], sizes["head_dim"], "even")
    return sizes


def _has_sliding_layers(settings: Settings, layers: int) -> bool:
    """Qwen lists a window that is usually switched off."""
    if not settings.get("use_sliding_window"):
        return False
    if kinds := settings.get("layer_types"):
        return bool(kinds != ["full_attention"] * layers)
    first_sliding = settings.get("max_window_layers", 28)
    return not (isinstance(first_sliding, int) and first_sliding >= layers)


def _refuse_window(settings: Settings, key: str, context: int, default: int | None) -> None:
    window = settings.values.get(key, default)
    if window and not (isinstance(window, int) and window >= context):
        raise settings.unsupported(key, window, "use a model that attends to its whole context")


def _json_frequencies(settings: Settings, head_dim: int, context: int) -> Frequencies:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    nested = settings.get(key, {})
    if isinstance(nested, dict):
        nested = nested.get("full_attention", nested)  # version 5 may list them by layer type
    if not isinstance(nested, dict):
        raise settings.invalid(key, nested, "an object")
    rope = Settings(settings.path, {**settings.values, **nested})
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
