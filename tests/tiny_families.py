"""Tiny random models of the families beyond Llama and Qwen, in which every feature changes the logits.

Each is written as its publisher saves it, and as llama.cpp's converter would then write it. Needs no torch.
"""

import json
import math
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import tiny_models
from safetensors.numpy import save_file

WINDOW = 8
ORIGINAL_CONTEXT = 32
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
}
GRANITE_4 = GRANITE | {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "tie_word_embeddings": True,
}
PHI = {"model_type": "phi3", "original_max_position_embeddings": 256}
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "head_dim": 32,
    "sliding_window": WINDOW,
    "rope_theta": 1e6,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "query_pre_attn_scalar": 32,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "mistral-nemo": {"model_type": "mistral", "sliding_window": None, "head_dim": 32},
    "ministral": {
        "model_type": "ministral",
        "sliding_window": WINDOW,
        "layer_types": [FULL, SLIDING],
        "head_dim": 16,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3-window": {
        "model_type": "qwen3",
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
        "rope_scaling": YARN | {"truncate": False, "beta_fast": 4.0, "attention_factor": 1.4},
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True},
    "smollm3-window": {
        "model_type": "smollm3",
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "granite": GRANITE | {"model_type": "granite", "attention_bias": True},
    "granite4": GRANITE_4 | {"position_embedding_type": "rope"},
    "granite4-nope": GRANITE_4 | {"position_embedding_type": "nope"},
    "phi3": PHI | {"sliding_window": WINDOW},
    "phi4-mini": PHI
    | {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
        "tie_word_embeddings": True,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.3, 1.1, 1.6, 1.2, 1.5],
            "long_factor": [1.5, 2.0, 3.5, 4.0, 7.0, 8.0],
        },
    },
    "gemma3": GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3-multimodal": GEMMA | {"query_pre_attn_scalar": 12, "layer_types": [SLIDING, FULL] * 3},
    "gpt2": {"model_type": "gpt2"},
}
WRAPPERS = {"ministral3": "mistral3", "gemma3-multimodal": "gemma3"}
# GGUF cannot hold the others: it drops their windows, or Gemma's attention scale.
GGUF_ARCHITECTURES = {
    "mistral-nemo": "llama",
    "ministral3": "mistral3",
    "qwen2-yarn": "qwen2",
    "smollm3": "smollm3",
    "granite": "granite",
    "granite4": "granite",
    "granite4-nope": "granite",
    "phi3": "phi3",
    "phi4-mini": "phi3",
    "gemma3": "gemma3",
    "gpt2": "gpt2",
}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256, "layer_norm_epsilon": 1e-3}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_config(name, **overrides):
    if name == "gpt2":
        ids = {"vocab_size": len(tiny_models.TOKENS), "bos_token_id": 0, "eos_token_id": tiny_models.END}
        return CONFIGS[name] | GPT2 | ids | overrides
    return tiny_models.COMMON | {"pad_token_id": 0} | CONFIGS[name] | overrides


def make_weights(config):
    """Float32 weights under their published names."""
    kind = config["model_type"]
    if kind == "gpt2":
        return _gpt2_weights(config)
    like = "qwen3" if kind == "gemma3_text" else kind
    weights = tiny_models.make_weights(config | {"model_type": like})
    rng = np.random.default_rng(1)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):

        def fuse(name, *parts, layer=layer):
            weights[f"{layer}.{name}.weight"] = np.vstack([weights.pop(f"{layer}.{p}.weight") for p in parts])

        if kind == "phi3":
            fuse("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
            fuse("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj")
        if kind == "granitemoehybrid":
            fuse("shared_mlp.input_linear", "mlp.gate_proj", "mlp.up_proj")
            fuse("shared_mlp.output_linear", "mlp.down_proj")
        if kind == "gemma3_text":
            for name in "pre_feedforward_layernorm", "post_feedforward_layernorm":
                weights[f"{layer}.{name}.weight"] = np.float32(rng.uniform(0.5, 1.5, config["hidden_size"]))
    if kind == "gemma3_text":
        weights |= {name: weight - 1 for name, weight in weights.items() if name.endswith("norm.weight")}
    if kind.startswith("granite"):  # or the embedding would drown all that the layers add
        weights["model.embed_tokens.weight"] /= config["embedding_multiplier"] ** 0.5
    return weights


def _gpt2_weights(config):
    rng = np.random.default_rng(0)
    width = config["n_embd"]
    weights = {
        "wte.weight": rng.normal(0, 0.25, (config["vocab_size"], width)),
        "wpe.weight": rng.normal(0, 0.25, (config["n_positions"], width)),
    }
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    gains = ["ln_f"]
    for layer in range(config["n_layer"]):
        gains += f"h.{layer}.ln_1", f"h.{layer}.ln_2"
        for name, (columns, outputs) in matrices.items():
            shape = columns * width, outputs * width
            weights[f"h.{layer}.{name}.weight"] = rng.normal(0, shape[0] ** -0.5, shape)
            weights[f"h.{layer}.{name}.bias"] = rng.normal(0, 0.3, shape[1])
    for name in gains:
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)
        weights[f"{name}.bias"] = rng.normal(0, 0.3, width)
    return {name: np.float32(weight) for name, weight in weights.items()}


def to_float8(weights, block=None):
    """Round each projection to E4M3, with one scale or with one for each block."""
    stored = dict(weights)
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            height, width = block or weight.shape
            blocks = math.ceil(len(weight) / height), math.ceil(weight.shape[1] / width)
            spread = np.random.default_rng(len(name)).uniform(1, 3, blocks)
            scales = np.float32(np.abs(weight).max() / 448 * spread)
            each = np.kron(scales, np.ones((height, width), np.float32))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / each).astype(ml_dtypes.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales if block else scales.reshape(())
            if not block:
                stored[name.replace("weight", "activation_scale")] = np.array(0.5, np.float32)
    return stored


def write_folder(path, name, *, float8=None, block=None, **overrides):
    """Write a model that transformers can load too. Ministral 3 is in float8, unless that is False."""
    path = tiny_models.write_folder(path)  # for its tokenizer
    config = text_config(name, **overrides)
    weights = make_weights(config)
    if name == "gpt2":
        weights["h.0.attn.bias"] = np.tril(np.ones((1, 1, 16, 16), np.float32))
    float8 = name == "ministral3" if float8 is None else float8
    if float8:
        weights = to_float8(weights, block)
    if name in WRAPPERS:
        config = {"model_type": WRAPPERS[name], "text_config": config, "vision_config": VISION}
        weights = {f"language_model.{key}": weight for key, weight in weights.items()}
        weights["vision_tower.unread.weight"] = np.ones((2, 2), np.float32)
    if float8:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic" if block else "static",
            "weight_block_size": block,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        }
    (path / "config.json").write_text(json.dumps(config))
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    return path


def write_gguf(path, name, kind="F32", *, edit=None, **overrides):
    """Write the model of `write_folder`, without float8."""
    architecture = GGUF_ARCHITECTURES[name]
    config = text_config(name, **overrides)
    writer = gguf.GGUFWriter(path, architecture)
    (_add_gpt2_settings if name == "gpt2" else _add_settings)(writer, config)
    tiny_models.add_tokenizer(writer, config["vocab_size"])

    members = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(members[architecture], 6)
    matrix_type = gguf.GGMLQuantizationType[kind]
    as_llama = {"model_type": "granite"} if architecture == "granite" else {}
    for key, weight in make_weights(config | as_llama).items():
        if architecture in ("llama", "mistral3", "granite", "smollm3") and key.split(".")[-2] in ROTATED:
            head_dim = config.get("head_dim", 16)
            weight = (
                weight.reshape(-1, 2, head_dim // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
            )
        if architecture == "gemma3" and key.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "gpt2" and ".c_" in key:
            weight = np.ascontiguousarray(weight.T)
        stored = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 1 or key == "wpe.weight":
            writer.add_tensor(stored, weight)
        else:
            writer.add_tensor(stored, gguf.quantize(weight, matrix_type), raw_dtype=matrix_type)

    tiny_models.finish_gguf(writer, edit)
    return Path(path)


ROTATED = ("q_proj", "k_proj")


def _add_gpt2_settings(writer, config):
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _add_settings(writer, config):
    tiny_models.add_settings(writer, config)
    kind = config["model_type"]
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
    if kind == "ministral3":
        writer.add_rope_scaling_yarn_log_mul(scaling["mscale_all_dim"])
        writer.add_attn_temperature_scale(scaling["llama_4_scaling_beta"])
    if kind.startswith("granite"):
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if kind == "granitemoehybrid":
        writer.add_expert_count(0)
        writer.add_ssm_conv_kernel(4)
        writer.add_rope_scaling_finetuned(config["position_embedding_type"] == "rope")
    if kind == "phi3":
        original = config["original_max_position_embeddings"]
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_dimension_count(int(16 * config.get("partial_rotary_factor", 1)))
        writer.add_sliding_window(config.get("sliding_window") or 0)
    if kind == "phi3" and scaling:
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch) / math.log(original)))
        writer.add_tensor("rope_factors_long.weight", np.float32(scaling["long_factor"]))
        writer.add_tensor("rope_factors_short.weight", np.float32(scaling["short_factor"]))
    if kind == "gemma3_text":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])


def worst_error(ours, theirs):
    """The greatest, over the rows, of a row's RMS error as a share of the spread of its logits."""
    return float((np.sqrt(np.mean(np.square(ours - theirs), axis=1)) / theirs.std(axis=1)).max())
