"""Tiny random models of each family, as Hugging Face folders and as GGUF files. Needs no torch."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

FAMILIES = ("llama", "llama3", "qwen2", "qwen3")
LATTICE_KINDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
KINDS = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
KINDS += ("IQ4_NL", "IQ4_XS", "MXFP4", *LATTICE_KINDS)

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "Ġ s", "a t", "i s", "Ġ is", "l l"]
ALPHABET = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]  # byte-level BPE's 256 letters
TOKENS = CONTROLS + ALPHABET + [pair.replace(" ", "") for pair in MERGES]
END = TOKENS.index("<|im_end|>")
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

COMMON = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": None,
    "eos_token_id": END,
}
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
DIFFERENCES = {
    "llama": {"model_type": "llama"},
    "llama3": {"model_type": "llama", "rope_scaling": LLAMA3_SCALING, "tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3": {"model_type": "qwen3", "rope_theta": 1e6, "head_dim": 32},
}


def make_config(family="llama", **overrides):
    """The contents of config.json."""
    config = COMMON | DIFFERENCES[family] | overrides
    return {"architectures": [f"{config['model_type'].title()}ForCausalLM"]} | config


def make_weights(config, seed=0):
    """Float32 weights under their Hugging Face names. Each matrix keeps its input's variance."""
    rng = np.random.default_rng(seed)
    family, width, mlp_width = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = _head_dim(config)
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    weights = {}

    def gain(name, size):
        weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, size)

    def linear(name, outputs, columns, bias=False, spread=1):
        weights[f"{name}.weight"] = rng.normal(0, spread / columns**0.5, (outputs, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    linear("model.embed_tokens", config["vocab_size"], width, spread=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        gain(f"{layer}.input_layernorm", width)
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            bias = family == "qwen2" or config.get("attention_bias")
            linear(f"{layer}.self_attn.{name}_proj", outputs, width, bias)
        linear(f"{layer}.self_attn.o_proj", width, queries, config.get("attention_bias"))
        if family == "qwen3":
            gain(f"{layer}.self_attn.q_norm", head_dim)
            gain(f"{layer}.self_attn.k_norm", head_dim)
        if family == "bitnet":
            gain(f"{layer}.self_attn.attn_sub_norm", queries)
            gain(f"{layer}.mlp.ffn_sub_norm", mlp_width)
        gain(f"{layer}.post_attention_layernorm", width)
        linear(f"{layer}.mlp.gate_proj", mlp_width, width, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", mlp_width, width, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", width, mlp_width, config.get("mlp_bias"))
    gain("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width, spread=2)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def write_folder(path, family="llama", seed=0, *, shards=1, **overrides):
    """Write a model that transformers can load too. `overrides` go into config.json."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    config = make_config(family, **overrides)
    (path / "config.json").write_text(json.dumps(config))

    dtype = ml_dtypes.bfloat16 if config["torch_dtype"] == "bfloat16" else config["torch_dtype"]
    weights = {name: weight.astype(dtype) for name, weight in make_weights(config, seed).items()}
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    homes = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(weights)}
    for file in set(homes.values()):
        held = {name: weight for name, weight in weights.items() if homes[name] == file}
        save_file(held, path / file, metadata={"format": "pt"})
    if shards > 1:
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))

    (path / "tokenizer.json").write_text(json.dumps(_tokenizer_file()))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": TOKENS[END],
        "chat_template": TEMPLATE,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def write_gguf(path, family="llama", kind="Q8_0", seed=0, *, part_tensors=0, edit=None, **overrides):
    """Write the model of `write_folder` as llama.cpp's converter would, and return the first file.

    K-quants and IQ types are the exception: the model is 256 wide, and its matrices are random blocks.
    `part_tensors` splits the file, and `edit(writer)` may change it just before it is written.
    """
    wide = (
        {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
        if kind.endswith("_K") or kind.startswith("IQ")
        else {}
    )
    config = make_config(family, **wide | overrides)
    architecture = config["model_type"]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_tensors)
    add_settings(writer, config)
    add_tokenizer(writer, config["vocab_size"])

    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[architecture], config["num_hidden_layers"])
    rng, matrix_type = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    for name, weight in make_weights(config, seed).items():
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            halves = weight.reshape(-1, 2, _head_dim(config) // 2, *weight.shape[1:])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        name = names.get_name(name, try_suffixes=(".weight", ".bias")) or _bitnet_name(name)
        if weight.ndim == 1:
            writer.add_tensor(name, weight)
        else:
            data = _random_blocks(rng, kind, weight) if wide else gguf.quantize(weight, matrix_type)
            writer.add_tensor(name, data, raw_dtype=matrix_type)

    finish_gguf(writer, edit)
    return writer.format_shard_names(Path(path))[0]


def finish_gguf(writer, edit=None):
    """Write the file out, after `edit(writer)` has had its turn."""
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tokenizer_file():
    """Spelt out, since `tokenizers` 0.x and 1.x build one in different ways."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token} | flags for index, token in enumerate(CONTROLS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [pair.split() for pair in MERGES]},
    }


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _bitnet_name(name):
    """`gguf` knows neither the sub-norms' names in transformers, nor a BitNet with a head of its own."""
    parts = name.split(".")
    return "output.weight" if name == "lm_head.weight" else f"blk.{parts[2]}.{parts[4]}.weight"


def add_settings(writer, config):
    head_dim = _head_dim(config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling["factor"])
    if scaling.get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
        turns = scaling["original_max_position_embeddings"] / wavelengths
        ramp = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        speeds = np.interp(turns, ramp, [1 / scaling["factor"], 1])
        writer.add_tensor("rope_freqs.weight", (1 / speeds).astype(np.float32))


def add_tokenizer(writer, size):
    padding = [f"[PAD{index}]" for index in range(len(TOKENS), size)]
    types = [gguf.TokenType.CONTROL if token in CONTROLS else gguf.TokenType.NORMAL for token in TOKENS]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS + padding)
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def _random_blocks(rng, kind, weight):
    """Random blocks whose values have a mean near 0 and about the spread of `weight`."""
    matrix_type = gguf.GGMLQuantizationType[kind]
    block_weights, size = gguf.GGML_QUANT_SIZES[matrix_type]
    blocks = rng.integers(0, 256, (len(weight), weight.shape[1] // block_weights, size), np.uint8)
    halves = blocks.view(np.float16)
    scales = weight.std() * rng.uniform(0.5, 1.5, blocks.shape[:2])
    if kind == "Q6_K":
        halves[..., -1] = scales / 1400
    elif kind == "Q3_K":
        halves[..., -1] = scales / 43
    elif kind == "Q2_K":
        halves[..., -2], halves[..., -1] = scales / 14, scales / 14 * 1.5
    elif kind in ("Q4_K", "Q5_K"):
        mean_code = 7.5 if kind == "Q4_K" else 15.5
        halves[..., 0], halves[..., 1] = scales / 35 / mean_code, scales / 35
    else:
        _set_iq_scales(blocks, kind, np.ones_like(scales))
        _set_iq_scales(blocks, kind, scales / gguf.dequantize(blocks[0], matrix_type).std())
    return blocks.reshape(len(weight), -1)


def _set_iq_scales(blocks, kind, scales):
    words, bits = blocks.view(np.uint16), scales.astype(np.float16).view(np.uint16)
    if kind == "IQ1_M":  # each of its last four words has a nibble of the scale
        words[..., -4:] = words[..., -4:] & 0x0FFF | bits[..., None] >> np.uint16([0, 4, 8, 12]) << 12
    else:
        words[..., 0] = bits
