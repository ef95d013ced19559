"""Writes the models of `tiny_architectures` as GGUF files, in the layouts that converters have given them."""

import re
from pathlib import Path

import gguf
import numpy as np
import tiny_models
from tiny_architectures import EXPERTS, FULL, SLIDING, make_weights, rotate, text_config

ARCHITECTURES = {
    "qwen35": "qwen35",
    "qwen35-moe": "qwen35moe",
    "bonsai2": "qwen35",
    "qwen3-moe": "qwen3moe",
    "lfm2": "lfm2",
    "lfm2-moe": "lfm2moe",
    "gpt-oss": "gpt-oss",
    "gemma4": "gemma4",
    "gemma4-moe": "gemma4",
}
# What the converter renames before it looks a tensor up.
RENAMES = {
    "dt_bias": "dt_proj.bias",
    "expert_bias": "expert_bias.bias",
    "layer_scalar": "layer_scalar.weight",
    "sinks": "sinks.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "mtp.fc.": "mtp.layers.0.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "mtp.layers.0.enorm.",
    "mtp.pre_fc_norm_hidden.": "mtp.layers.0.hnorm.",
    "mtp.norm.": "mtp.layers.0.shared_head.norm.",
}
# The tensors that newer converters and their options stack, and those in which Ollama's differs.
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
OLLAMA_NAMES = {
    "qwen": {"ssm_dt.bias": "ssm_dt", "blk.3.": "mtp.layers.0."},
    "lfm2": {"token_embd_norm": "output_norm"},
    "gpt-": {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
    "gemm": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
}


def write_gguf(path, name, layout="apart", *, edit=None, **overrides):
    """Write a model in the layout "apart", "fused" or "ollama", after `edit(keys, tensors)`.

    A key that starts with a dot takes the architecture's name.
    """
    architecture = ARCHITECTURES[name]
    config = text_config(name, **overrides)
    weights = make_weights(name, config)
    keys = _keys(architecture, config)
    if name == "bonsai2":
        weights, manifest = rotate(weights, config)
        keys |= _hadamard_keys(config, manifest)
    if architecture.startswith("qwen35"):
        weights = {
            key: _qwen35_form(key, weight, config, name == "bonsai2") for key, weight in weights.items()
        }
    tensors = {
        _gguf_name(architecture, config, key): weight for key, weight in _stack_experts(weights).items()
    }
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    if layout == "fused":
        _fuse(tensors, architecture)
    if layout == "ollama":
        architecture, tensors = _as_ollama(architecture, keys, tensors, config)
    if edit:
        edit(keys, tensors)

    writer = gguf.GGUFWriter(path, architecture)
    tiny_models.add_tokenizer(writer, config["vocab_size"])
    for key, value in keys.items():
        add = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        add[type(value)](architecture + key if key.startswith(".") else key, value)
    for key, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType.MXFP4 if tensor.dtype == np.uint8 else None
        is_squeezed = re.search("conv|inp_shexp", key) and tensor.ndim > 1
        writer.add_tensor(
            key, np.ascontiguousarray(tensor.squeeze() if is_squeezed else tensor), raw_dtype=kind
        )
    tiny_models.finish_gguf(writer)
    return Path(path)


def _gguf_name(architecture, config, name):
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    name = name.replace("mtp.layers.0.", f"model.layers.{config['num_hidden_layers']}.")
    name = re.sub(r"model\.(.*\.feed_forward\.experts)", r"\1", name)
    members = {value: member for member, value in gguf.MODEL_ARCH_NAMES.items()}
    # An older `gguf` knows the multi-token head only in another architecture.
    for each in architecture, "glm4moe":
        if found := gguf.get_tensor_name_map(members[each], 5).get_name(name, (".weight", ".bias", ".scale")):
            return found
    raise KeyError(name)


def _qwen35_form(name, weight, config, rotated):
    """Add the 1 to gains, and reorder DeltaNet's value heads so that neighbours have different key heads."""
    if "linear_attn" not in name:
        return weight + 1 if weight.ndim == 1 else weight
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tiled(rows):
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if re.search("qkv|conv1d", name):
        keys = 2 * key_heads * config["linear_key_head_dim"]
        return np.concatenate([weight[:keys], tiled(weight[keys:])])
    if "out_proj" in name:
        return weight if rotated else tiled(weight.T).T
    return weight if "norm" in name else tiled(-np.exp(weight) if "A_log" in name else weight)


def _stack_experts(weights):
    """Give the gate, up and down one tensor each: [experts, outputs, columns]."""
    stacked = {}
    for name, weight in weights.items():
        if match := re.fullmatch(r"(.*experts)\.\d+\.(.*)", name):
            stacked[f"{match[1]}.{match[2]}"] = np.stack(
                [weights[f"{match[1]}.{n}.{match[2]}"] for n in range(EXPERTS)]
            )
        elif match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(|_blocks|_bias)", name):
            stem, role, ending = match.groups()
            if ending == "_blocks":
                weight = _ggml_blocks(weight, weights[name.replace("_blocks", "_scales")])
            parts = {"down": weight}
            if role == "gate_up":
                halves = (weight[:, 0::2], weight[:, 1::2]) if ending else np.split(weight, 2, axis=1)
                parts = dict(zip(["gate", "up"], halves, strict=True))
            suffix = "bias" if ending == "_bias" else "weight"
            stem = stem.replace("mlp.experts", "experts").replace("experts", "mlp.experts")
            stacked |= {f"{stem}.{part}_proj.{suffix}": each for part, each in parts.items()}
        elif not name.endswith("_proj_scales"):
            stacked[name] = weight
    return stacked


def _ggml_blocks(blocks, scales):
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
    stored = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)
    return stored.reshape(*scales.shape[:2], -1)


def _fuse(tensors, architecture):
    for layer in range(5):
        for fusion, parts in FUSIONS.items():
            for suffix in "weight", "bias":
                names = [f"blk.{layer}.{part}.{suffix}" for part in parts]
                is_unknown = architecture == "gpt-oss" and "exps" in fusion
                if all(name in tensors for name in names) and not is_unknown:
                    pieces = [tensors.pop(name) for name in names]
                    tensors[f"blk.{layer}.{fusion}.{suffix}"] = np.concatenate(
                        pieces, axis=int("exps" in fusion)
                    )


def _as_ollama(architecture, keys, tensors, config):
    for old, new in OLLAMA_NAMES[architecture[:4]].items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    if architecture.startswith(("qwen35", "gemma4")):
        tensors["v.blk.0.attn_q.weight"] = tensors["mm.0.weight"] = np.ones((2, 2), np.float32)
    if architecture.startswith("qwen35"):
        del keys[".nextn_predict_layers"], keys[".attention.recurrent_layers"]
        keys[".block_count"] = config["num_hidden_layers"]
        keys[".attention.head_count_kv"] = [2 * (kind == FULL) for kind in config["layer_types"]]
        keys |= {".rope.dimension_sections": [3, 3, 2], ".ssm.v_head_reordered": True}
    if architecture == "lfm2":
        keys[".feed_forward_length"] = config["block_ff_dim"]
    if architecture == "gpt-oss":
        del (
            keys[".expert_feed_forward_length"],
            keys[".rope.scaling.type"],
            keys[".rope.scaling.yarn_truncate"],
        )
    return architecture.replace("-", ""), tensors


def _keys(architecture, config):
    layers, kinds = config["num_hidden_layers"], config.get("layer_types", [])
    head_dim = config.get("global_head_dim", config.get("head_dim", 16))
    keys = {
        ".block_count": layers,
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": 4,
        ".attention.head_count_kv": 2,
        ".attention.key_length": head_dim,
        ".attention.value_length": head_dim,
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".rope.freq_base": 1e4,
    }
    if "num_experts" in config or "num_local_experts" in config:
        keys |= {".expert_count": EXPERTS, ".expert_used_count": 2, ".expert_feed_forward_length": 32}
    if architecture.startswith("qwen35"):
        heads, drafts = config["linear_num_value_heads"], config["mtp_num_hidden_layers"]
        keys |= {
            ".block_count": layers + drafts,
            ".nextn_predict_layers": drafts,
            ".attention.recurrent_layers": [kind != FULL for kind in kinds] + [False] * drafts,
            ".full_attention_interval": config["full_attention_interval"],
            ".rope.dimension_count": 16,
            ".rope.dimension_sections": [3, 3, 2, 0],
            ".ssm.conv_kernel": config["linear_conv_kernel_dim"],
            ".ssm.state_size": config["linear_key_head_dim"],
            ".ssm.group_count": config["linear_num_key_heads"],
            ".ssm.time_step_rank": heads,
            ".ssm.inner_size": heads * config["linear_value_head_dim"],
        }
    if architecture == "qwen35moe":
        keys[".expert_shared_feed_forward_length"] = keys.pop(".feed_forward_length")
    if architecture.startswith("lfm2"):
        keys[".attention.head_count_kv"] = [2 * (kind == FULL) for kind in kinds]
        keys[".shortconv.l_cache"] = config["conv_L_cache"]
    if architecture == "lfm2moe":
        keys[".leading_dense_block_count"] = config["num_dense_layers"]
        keys |= {".expert_gating_func": 2, ".expert_weights_scale": config["routed_scaling_factor"]}
    if architecture == "gpt-oss":
        keys |= {
            ".attention.sliding_window": config["sliding_window"],
            ".rope.scaling.type": "yarn",
            ".rope.scaling.factor": config["rope_scaling"]["factor"],
            ".rope.scaling.original_context_length": config["rope_scaling"][
                "original_max_position_embeddings"
            ],
            ".rope.scaling.yarn_truncate": config["rope_scaling"]["truncate"],
        }
    return keys | (_gemma4_keys(config) if architecture == "gemma4" else {})


def _gemma4_keys(config):
    slides = [kind == SLIDING for kind in config["layer_types"]]
    shared, width = config["num_kv_shared_layers"], config["intermediate_size"]
    full_kv_heads = config.get("num_global_key_value_heads", 2)
    return {
        ".feed_forward_length": [width] * (len(slides) - shared) + [2 * width] * shared,
        ".attention.head_count_kv": [2 if each else full_kv_heads for each in slides],
        ".attention.key_length_swa": config["head_dim"],
        ".attention.value_length_swa": config["head_dim"],
        ".attention.sliding_window": config["sliding_window"],
        ".attention.sliding_window_pattern": slides,
        ".attention.shared_kv_layers": shared,
        ".embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        ".final_logit_softcapping": config["final_logit_softcapping"],
        ".rope.freq_base_swa": config["rope_parameters"][SLIDING]["rope_theta"],
        ".rope.dimension_count": config["global_head_dim"],
        ".rope.dimension_count_swa": config["head_dim"],
    }


def _hadamard_keys(config, manifest):
    names = [_gguf_name("qwen35", config, record["name"]) for record in manifest["tensors"]]
    keys = {
        "version": 1 + manifest["tied_output"],
        "tied_output": manifest["tied_output"],
        "block_size": manifest["transform"]["block_size"],
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": [int(width) for width in manifest["signs"]],
        "sign_values": [sign for signs in manifest["signs"].values() for sign in signs],
        "weight_names": [name for name in names if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}
