"""Tiny random models with recurrent layers, experts or shared keys, in which every feature matters.

Each is written as its publisher saves it. `tiny_converter` writes them as GGUF. Needs no torch.
"""

import json
from functools import reduce

import numpy as np
import tiny_models
from safetensors.numpy import save_file

from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain

WIDTH = 64
WINDOW = 8
EXPERTS = 6
EXPERT_WIDTH = 32
POINTS = 64  # of Bonsai 2's transform
SLIDING, FULL = "sliding_attention", "full_attention"
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# It is longer than one of transformers' chunks of DeltaNet.
PROMPT = np.random.default_rng(0).integers(3, len(tiny_models.TOKENS), size=70).tolist()

MIXTURE = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}
QWEN35 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
LFM2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "conv_L_cache": 3,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "intermediate_size": EXPERT_WIDTH,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "truncate": False,
    },
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
CONFIGS = {
    "qwen35": QWEN35 | {"tie_word_embeddings": True},
    "qwen35-moe": QWEN35
    | MIXTURE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 96},
    "bonsai2": QWEN35 | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "intermediate_size": 128},
    "qwen3-moe": MIXTURE | {"model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True},
    "lfm2": LFM2
    | {
        "block_ff_dim": 120,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    },
    "lfm2-moe": LFM2
    | MIXTURE
    | {"model_type": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm2-vl": LFM2 | {"block_auto_adjust_ff_dim": False},
    "gpt-oss": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt-oss-dense": GPT_OSS,
    "gemma4": GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": len(tiny_models.TOKENS),
    },
    "gemma4-moe": GEMMA4
    | KEYS_AS_VALUES
    | {
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 2,
        "moe_intermediate_size": EXPERT_WIDTH,
        "use_bidirectional_attention": "vision",
    },
    "gemma4-unified": GEMMA4 | KEYS_AS_VALUES | {"model_type": "gemma4_unified_text"},
}
WRAPPERS = {
    "qwen35": "qwen3_5",
    "qwen35-moe": "qwen3_5_moe",
    "lfm2-vl": "lfm2_vl",
    "gemma4": "gemma4",
    "gemma4-unified": "gemma4_unified",
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
ENCODERS = {
    "qwen": (VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH}, "visual"),
    "lfm2": (VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}, "vision_tower"),
}
# With these seeds no router is near a tie on PROMPT, where rounding would choose another expert.
SEEDS = {
    "qwen35-moe": 4,
    "qwen3-moe": 24,
    "lfm2-moe": 18,
    "gpt-oss": 32,
    "gpt-oss-dense": 32,
    "gemma4-moe": 11,
}


def text_config(name, **overrides):
    config = tiny_models.COMMON | {"pad_token_id": 0} | CONFIGS[name] | overrides
    if "rope_parameters" in config:
        del config["rope_theta"]
    return config


class Weights(dict):
    """Float32 weights under their published names. Each matrix keeps its input's variance."""

    def __init__(self, config, seed):
        self.config = config
        self.rng = np.random.default_rng(seed)
        self.gain_offset = 1 if config["model_type"].startswith("qwen3_5") else 0

    def normal(self, name, *shape, spread, mean=0):
        self[name] = np.float32(self.rng.normal(mean, spread, shape))

    def uniform(self, name, size, offset=0):
        self[name] = np.float32(self.rng.uniform(0.5, 1.5, size) - offset)

    def gains(self, layer, *names, size=WIDTH):
        for name in names:
            self.uniform(f"{layer}.{name}.weight", size, self.gain_offset)

    def linear(self, name, outputs, columns=WIDTH, spread=1):
        self.normal(f"{name}.weight", outputs, columns, spread=spread / columns**0.5)

    def mlp(self, stem, width, names=("gate_proj", "up_proj", "down_proj")):
        for name, shape in zip(names, [(width, WIDTH), (width, WIDTH), (WIDTH, width)], strict=True):
            self.linear(f"{stem}.{name}", *shape)

    def experts_apart(self, stem, **options):
        for expert in range(EXPERTS):
            self.mlp(f"{stem}.experts.{expert}", EXPERT_WIDTH, **options)

    def experts_stacked(self, stem):
        self.normal(f"{stem}.experts.gate_up_proj", EXPERTS, 2 * EXPERT_WIDTH, WIDTH, spread=WIDTH**-0.5)
        self.normal(f"{stem}.experts.down_proj", EXPERTS, WIDTH, EXPERT_WIDTH, spread=EXPERT_WIDTH**-0.5)

    def attention(
        self, layer, head_dim, kv_heads=2, output="o_proj", norms=("q_norm", "k_norm"), gated=False
    ):
        self.linear(f"{layer}.self_attn.q_proj", 4 * head_dim * (1 + gated))
        self.linear(f"{layer}.self_attn.k_proj", kv_heads * head_dim)
        self.linear(f"{layer}.self_attn.v_proj", kv_heads * head_dim)
        self.linear(f"{layer}.self_attn.{output}", WIDTH, 4 * head_dim)
        self.gains(f"{layer}.self_attn", *norms, size=head_dim)


def _qwen3_moe_layer(weights, config, index, layer):
    weights.gains(layer, "input_layernorm", "post_attention_layernorm")
    weights.attention(layer, config["head_dim"])
    if index in config.get("mlp_only_layers", []):
        weights.mlp(f"{layer}.mlp", config["intermediate_size"])
    else:
        weights.linear(f"{layer}.mlp.gate", EXPERTS)
        weights.experts_apart(f"{layer}.mlp")


def _qwen35_layer(weights, config, index, layer):
    """The multi-token head has no index. It attends, and its experts are saved apart."""
    weights.gains(layer, "input_layernorm", "post_attention_layernorm")
    if index is None or config["layer_types"][index] == FULL:
        weights.attention(layer, config["head_dim"], gated=True)
    else:
        delta, heads = f"{layer}.linear_attn", config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        for name, outputs in {"qkv": channels, "z": values, "a": heads, "b": heads}.items():
            weights.linear(f"{delta}.in_proj_{name}", outputs)
        weights.normal(f"{delta}.conv1d.weight", channels, 1, config["linear_conv_kernel_dim"], spread=0.5)
        weights.normal(f"{delta}.A_log", heads, spread=0.7, mean=-2.5)  # slow enough to remember many tokens
        weights.normal(f"{delta}.dt_bias", heads, spread=1)
        weights.uniform(f"{delta}.norm.weight", config["linear_value_head_dim"])
        weights.linear(f"{delta}.out_proj", WIDTH, values)
    if "num_experts" not in config:
        weights.mlp(f"{layer}.mlp", config["intermediate_size"])
        return
    weights.linear(f"{layer}.mlp.gate", EXPERTS)
    weights.linear(f"{layer}.mlp.shared_expert_gate", 1)
    weights.mlp(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"])
    (weights.experts_apart if index is None else weights.experts_stacked)(f"{layer}.mlp")


def _lfm2_layer(weights, config, index, layer):
    weights.gains(layer, "operator_norm", "ffn_norm")
    if config["layer_types"][index] == FULL:
        weights.attention(layer, 16, output="out_proj", norms=("q_layernorm", "k_layernorm"))
    else:
        weights.linear(f"{layer}.conv.in_proj", 3 * WIDTH)
        weights.normal(f"{layer}.conv.conv.weight", WIDTH, 1, config["conv_L_cache"], spread=0.4)
        weights.linear(f"{layer}.conv.out_proj", WIDTH)
    names = "w1", "w3", "w2"
    if "num_experts" in config and index >= config["num_dense_layers"]:
        weights.linear(f"{layer}.feed_forward.gate", EXPERTS)
        weights.normal(f"{layer}.feed_forward.expert_bias", EXPERTS, spread=0.2)
        weights.experts_apart(f"{layer}.feed_forward", names=names)
    else:
        weights.mlp(f"{layer}.feed_forward", config["intermediate_size"], names)


def _gpt_oss_layer(weights, config, index, layer):
    """The experts hold MXFP4's values, and are large enough to reach the clamps."""
    weights.gains(layer, "input_layernorm", "post_attention_layernorm")
    weights.attention(layer, config["head_dim"], norms=())
    weights.normal(f"{layer}.self_attn.sinks", 4, spread=1, mean=2)
    weights.linear(f"{layer}.mlp.router", EXPERTS)
    for name in *(f"self_attn.{part}_proj" for part in "qkvo"), "mlp.router":
        weights.normal(f"{layer}.{name}.bias", len(weights[f"{layer}.{name}.weight"]), spread=0.3)
    for name, outputs, columns, least in (
        ("gate_up", 2 * EXPERT_WIDTH, WIDTH, 123),
        ("down", WIDTH, EXPERT_WIDTH, 119),
    ):
        stem = f"{layer}.mlp.experts.{name}_proj"
        blocks = weights.rng.integers(256, size=(EXPERTS, outputs, columns // 32, 16), dtype=np.uint8)
        scales = weights.rng.integers(least, least + 3, blocks.shape[:-1], np.uint8)
        if "quantization_config" in config:
            weights.update({f"{stem}_blocks": blocks, f"{stem}_scales": scales})
        else:
            codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
            values = np.ldexp(FP4[codes], scales[..., None].astype(np.int32) - 127)
            weights[stem] = np.ascontiguousarray(values.reshape(EXPERTS, outputs, columns).swapaxes(1, 2))
        weights.normal(f"{stem}_bias", EXPERTS, outputs, spread=0.5)


def _gemma4_layer(weights, config, index, layer):
    """A layer that shares keys and values has unused ones of its own, as in the published files."""
    norms = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm"
    weights.gains(layer, *norms, "post_feedforward_layernorm")
    weights.uniform(f"{layer}.layer_scalar", 1)
    if config["layer_types"][index] == SLIDING:
        weights.attention(layer, config["head_dim"])
    else:
        weights.attention(layer, config["global_head_dim"], config.get("num_global_key_value_heads", 2))
        if config.get("attention_k_eq_v"):
            del weights[f"{layer}.self_attn.v_proj.weight"]
    weights[f"{layer}.self_attn.q_norm.weight"] /= 4  # in place of attention's scale
    is_shared = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    is_wide = is_shared and config.get("use_double_wide_mlp", False)
    weights.mlp(f"{layer}.mlp", config["intermediate_size"] * (1 + is_wide))
    if size := config["hidden_size_per_layer_input"]:
        weights.linear(f"{layer}.per_layer_input_gate", size)
        weights.linear(f"{layer}.per_layer_projection", WIDTH, size)
        weights.gains(layer, "post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        weights.linear(f"{layer}.router.proj", EXPERTS, spread=WIDTH**0.5)
        weights.uniform(f"{layer}.router.scale", WIDTH)
        weights.uniform(f"{layer}.router.per_expert_scale", EXPERTS)
        weights.gains(
            layer, "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{n}" for n in "12")
        )
        weights.experts_stacked(layer)


LAYERS = {
    "qwen3_moe": _qwen3_moe_layer,
    "qwen3_5": _qwen35_layer,
    "lfm2": _lfm2_layer,
    "gpt_oss": _gpt_oss_layer,
    "gemma4": _gemma4_layer,
}


def make_weights(name, config):
    """The weights of the text model, before any rotation."""
    kind = config["model_type"]
    weights = Weights(config, SEEDS.get(name, 0))
    weights.linear("model.embed_tokens", config["vocab_size"], spread=2)
    weights.gains("model", "embedding_norm" if kind.startswith("lfm2") else "norm")
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], spread=2)
    [add_layer] = [function for prefix, function in LAYERS.items() if kind.startswith(prefix)]
    for index in range(config["num_hidden_layers"]):
        add_layer(weights, config, index, f"model.layers.{index}")
    if size := config.get("hidden_size_per_layer_input"):
        columns = config["num_hidden_layers"] * size
        weights.normal(
            "model.embed_tokens_per_layer.weight", config["vocab_size"], columns, spread=size**-0.5
        )
        weights.linear("model.per_layer_model_projection", columns)
        weights.gains("model", "per_layer_projection_norm", size=size)
    if config.get("mtp_num_hidden_layers"):
        weights.gains("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights.linear("mtp.fc", WIDTH, 2 * WIDTH)
        add_layer(weights, config, None, "mtp.layers.0")
    return dict(weights)


def rotate(weights, config):
    """Return Bonsai 2's form of the weights, and its manifest. A stored matrix is W diag(signs) H."""
    sylvester = reduce(np.kron, [[[1, 1], [1, -1]]] * (POINTS.bit_length() - 1)) / POINTS**0.5
    plain = "in_proj_a.weight", "in_proj_b.weight", "fc.weight"
    names = [name for name, weight in weights.items() if weight.ndim == 2 and not name.endswith(plain)]
    widths = {weights[name].shape[1] for name in names}
    signs = {width: np.random.default_rng(width).choice([-1, 1], width) for width in widths}
    rotated = dict(weights)
    for name in names:
        signed = weights[name] * signs[weights[name].shape[1]]
        rotated[name] = np.float32(signed.reshape(-1, POINTS) @ sylvester).reshape(signed.shape)
    tied = config["tie_word_embeddings"]
    roles = {"model.embed_tokens.weight": "inverse-after-lookup"}
    return rotated, {
        "schema_version": 3 if tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "tied_output": tied,
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": POINTS,
            "sign_mode": "explicit",
        },
        "signs": {str(width): vector.tolist() for width, vector in signs.items()},
        "tensors": [
            {"name": name, "axis": -1, "role": roles.get(name, "fold-before-matmul")} for name in names
        ],
    }


def write_folder(path, name, *, rotated=True, edit=None, **overrides):
    """Write a model, after `edit(weights)`. transformers loads each, but Bonsai 2 only if not `rotated`."""
    path = tiny_models.write_folder(path)  # for its tokenizer
    config = text_config(name, **overrides)
    weights = make_weights(name, config)
    if name == "bonsai2" and rotated:
        weights, manifest = rotate(weights, config)
        (path / "hadamard_packing.json").write_text(json.dumps(manifest))
    if edit:
        edit(weights)
    if name in WRAPPERS:
        vision, encoder = ENCODERS.get(name[:4], (None, "embed_audio"))
        config = {
            "model_type": WRAPPERS[name],
            "text_config": config,
            "vision_config": vision,
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
        weights = {
            key.replace("model.", "model.language_model.", 1): weight for key, weight in weights.items()
        }
        weights[f"model.{encoder}.unread.weight"] = np.ones((2, 2), np.float32)
    (path / "config.json").write_text(json.dumps(config))
    save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    return path


def reference_logits(checkpoint, prompt=PROMPT):
    """Run the reference in two steps, so that the second starts from the state that the first left."""
    [model] = load_models(get_backend("numpy"), [ModelPlan(checkpoint, context=len(prompt))])
    logits = []
    for chunk in prompt[:-5], prompt[-5:]:
        logits.append(model.step(chain(chunk, logits=len(chunk))).logits.copy())
        model.cache.commit(0, range(len(chunk)))
    return np.concatenate(logits)
