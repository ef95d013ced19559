"""A model's sizes, from config.json or GGUF metadata. Native code trusts them, so each is checked here."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...refimpl.decoder import DecoderConfig
from ...refimpl.errors import Error
from ...refimpl.rope import rope_frequencies
from .adapters import refuse_gguf_adapter
from .bitnet import BitNet
from .config_checks import (
    refuse_custom_code,
    refuse_json_window,
    refuse_other_gguf_models,
    refuse_other_json_models,
    require_causal_lm,
)
from .config_rope import MAX_CONTEXT, frequencies_from_json
from .quantized import METHOD, Quantized
from .settings import Settings

Quantization = BitNet | Quantized

FAMILIES = ("llama", "qwen2", "qwen3", "bitnet")
JSON_PREDICTORS, GGUF_PREDICTORS = ("roberta", "llada", "Dream"), ("llada", "dream")
BITNET_2B = ("bitnet-b1.58", "bitnet-25")  # bitnet.cpp's architectures
ATTENTION, MLP = ("query", "key", "value", "output"), ("gate", "up", "down")
MASKED_LM, UNUSED_POSITIONS = "RobertaForMaskedLM", 2  # the first rows of its table of positions
MAX_VOCABULARY = 2**20
BITNET_2B_VOCABULARY = 128_256
ACTIVATIONS = ("silu", "swish", "relu2")

# Each size's key in config.json, its key in GGUF, and its largest value.
SIZES = {
    "vocabulary": ("vocab_size", "vocab_size", MAX_VOCABULARY),
    "width": ("hidden_size", "embedding_length", 2**15),
    "layers": ("num_hidden_layers", "block_count", 2**9),
    "heads": ("num_attention_heads", "attention.head_count", 2**9),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv", 2**9),
    "head_dim": ("head_dim", "attention.key_length", 2**9),
    "mlp_width": ("intermediate_size", "feed_forward_length", 2**17),
    "context": ("max_position_embeddings", "context_length", MAX_CONTEXT),
}
JSON_SIZES = {name: keys[0] for name, keys in SIZES.items()}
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

# What transformers' config classes give a key that the file lacks.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_QWEN = _LLAMA | {"vocab_size": 151_936, "intermediate_size": 22_016, "max_position_embeddings": 32_768}
DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "bitnet": {
        "vocab_size": BITNET_2B_VOCABULARY,
        "hidden_size": 2560,
        "intermediate_size": 6912,
        "num_hidden_layers": 30,
        "num_attention_heads": 20,
        "max_position_embeddings": 2048,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
    },
    "roberta": {
        "vocab_size": 50_265,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
    },
}
DEFAULT_KV_HEADS = {"qwen2": 32, "qwen3": 32, "bitnet": 5}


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
    refuse_custom_code(settings, family)
    refuse_other_json_models(settings)
    if family in JSON_PREDICTORS:
        settings.forbid("quantization_config")
    if family == "llada":
        return _llada_config(settings)
    if family == "roberta":
        return _roberta_config(settings)
    if family == "Dream":  # Qwen2, trained on with no causal mask
        return replace(_llama_config(settings, "qwen2"), bidirectional=True)
    require_causal_lm(settings)
    config = _llama_config(settings, family)
    quantization = quantization_from_json(path, values)
    return quantization.configure(config) if quantization else config


def _llama_config(stated: Settings, family: str) -> DecoderConfig:
    settings = stated.with_defaults(DEFAULTS[family])
    sizes = _sizes(settings, JSON_SIZES)
    # A null count of key/value heads means one for each head, but an absent one means the family's.
    usual = DEFAULT_KV_HEADS.get(family)
    if "num_key_value_heads" not in stated.values and usual and sizes["heads"] % usual == 0:
        sizes["kv_heads"] = usual
    refuse_json_window(stated, family, sizes["layers"], sizes["context"])

    biases: tuple[str, ...] = ATTENTION if settings.get("attention_bias") else ()
    if family == "qwen2":
        biases = ("query", "key", "value")
    if family == "llama" and settings.get("mlp_bias"):
        biases += MLP
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number("rms_norm_eps"),
        rope_frequencies=tuple(frequencies_from_json(settings, sizes["head_dim"], sizes["context"]).tolist()),
        tied_head=bool(settings.get("tie_word_embeddings")),
        head_norms=family == "qwen3",
        biases=biases,
        squared_relu=settings.choice("hidden_act", ACTIVATIONS) == "relu2",
        sub_norms=family == "bitnet",
    )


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
    sizes = _sizes(settings.with_defaults({"embedding_size": settings.get("vocab_size")}), LLADA_SIZES)
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number("rms_norm_eps", 1e-5),
        rope_frequencies=tuple(frequencies_from_json(settings, sizes["head_dim"], sizes["context"]).tolist()),
        tied_head=bool(settings.get("weight_tying")),
        bidirectional=True,
    )


def _roberta_config(settings: Settings) -> DecoderConfig:
    settings.choice("hidden_act", ("gelu", "gelu_python"), "gelu")
    settings.choice("position_embedding_type", ("absolute",), "absolute")
    settings.choice("pad_token_id", (1,), 1)  # transformers numbers the positions from this id + 1
    settings.forbid("is_decoder", "add_cross_attention")
    if (heads := settings.get("architectures") or [MASKED_LM]) != [MASKED_LM]:
        raise settings.unsupported("architectures", heads, f"only {MASKED_LM} can fill masks")
    unused = {"head_dim": None, "num_key_value_heads": None}  # by transformers' RoBERTa
    sizes = _sizes(
        Settings(settings.path, {**settings.values, **unused}).with_defaults(DEFAULTS["roberta"]), JSON_SIZES
    )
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
    refuse_gguf_adapter(path, metadata)
    family = settings.choice("general.architecture", FAMILIES + BITNET_2B + GGUF_PREDICTORS)
    keys = {name: f"{family}.{keys[1]}" for name, keys in SIZES.items()}
    sizes = _sizes(Settings(path, {**metadata, keys["vocabulary"]: embedding_rows}), keys)
    head_dim = sizes["head_dim"]
    refuse_other_gguf_models(settings, family, head_dim, sizes["context"])
    causal = family not in GGUF_PREDICTORS
    settings.choice(f"{family}.attention.causal", (causal,), causal)
    usual = _usual_activation(settings, family, embedding_rows)

    frequencies = rope_frequencies(head_dim, settings.number(f"{family}.rope.freq_base", 10000))
    if settings.choice(f"{family}.rope.scaling.type", ("none", "linear"), "linear") == "linear":
        factors = (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear")  # 0 means no scaling
        frequencies /= next((settings.number(key) for key in factors if settings.get(key)), 1)
    return DecoderConfig(
        **sizes,
        norm_epsilon=settings.number(f"{family}.attention.layer_norm_rms_epsilon"),
        rope_frequencies=tuple(frequencies.tolist()),
        head_norms=family == "qwen3",
        squared_relu=settings.choice(f"{family}.hidden_activation", ACTIVATIONS, usual) == "relu2",
        sub_norms=family.startswith("bitnet"),
        bidirectional=family in GGUF_PREDICTORS,
    )


def _usual_activation(settings: Settings, family: str, vocabulary: int) -> str:
    """Tell BitNet's releases apart by their vocabularies, since converters give both the same architecture.

    Microsoft's 2B-4T has the squared ReLU and Llama 3's BPE. 1bitLLM's models have SiLU and SentencePiece.
    """
    if family == "bitnet-b1.58":
        return "silu" if settings.get("tokenizer.ggml.model") == "llama" else "relu2"
    if family == "bitnet":
        return "relu2" if vocabulary == BITNET_2B_VOCABULARY else "silu"
    return "relu2" if family == "bitnet-25" else "silu"


def _sizes(settings: Settings, keys: Mapping[str, str]) -> dict[str, Any]:
    def size(name: str, default: int | None = None) -> int:
        return settings.size(keys[name], SIZES[name][2], default)

    defaults = {"kv_heads": size("heads"), "head_dim": size("width") // size("heads")}
    sizes = {name: size(name, defaults.get(name)) for name in SIZES}
    if sizes["heads"] % sizes["kv_heads"]:
        raise settings.invalid(keys["kv_heads"], sizes["kv_heads"], f"a divisor of {sizes['heads']} heads")
    if sizes["head_dim"] % 2:
        raise settings.invalid(keys["head_dim"], sizes["head_dim"], "even")
    return sizes
