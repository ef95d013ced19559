"""Tiny model files that are the same on every machine, for ever: their numbers come from SHAKE-128.

The pinned hashes depend on each byte here. So this shares no code with `tiny_models`, which may change.
"""

import hashlib
import json
import math

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

CONTROLS = ["<s>", "<pad>", "</s>", "<mask>"]
LETTERS = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
MERGES = ["Ġ t", "h e", "Ġt he", "i n"]
TOKENS = CONTROLS + LETTERS + [pair.replace(" ", "") for pair in MERGES]
MASK, HEADS, KV_HEADS, CONTEXT = 3, 4, 2, 64

# Our short name for each weight of a layer: its name in transformers, in LLaDA and in GGUF.
LAYER = {
    "attention_norm": ("input_layernorm", "attn_norm", "attn_norm"),
    "query": ("self_attn.q_proj", "q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_out", "attn_output"),
    "mlp_norm": ("post_attention_layernorm", "ff_norm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ff_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ff_out", "ffn_down"),
    "query_norm": ("self_attn.q_norm", None, "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", None, "attn_k_norm"),
    "attention_sub_norm": ("self_attn.attn_sub_norm", None, "attn_sub_norm"),
    "mlp_sub_norm": ("mlp.ffn_sub_norm", None, "ffn_sub_norm"),
}
STEMS = {
    "layer": ("model.layers", "model.transformer.blocks", "blk"),
    "embedding": ("model.embed_tokens", "model.transformer.wte", "token_embd"),
    "norm": ("model.norm", "model.transformer.ln_f", "output_norm"),
    "head": ("lm_head", "model.transformer.ff_out", "output"),
}
TRANSFORMERS, LLADA, GGUF = range(3)

# Each GGUF type's number, a block's weights and bytes, and a typical value of the float16 at each offset.
BLOCKS = {
    "Q4_0": (2, 32, 18, {0: 2**-6}),
    "Q4_1": (3, 32, 20, {0: 2**-6, 2: -(2**-3)}),
    "Q5_0": (6, 32, 22, {0: 2**-7}),
    "Q5_1": (7, 32, 24, {0: 2**-7, 2: -(2**-3)}),
    "Q8_0": (8, 32, 34, {0: 2**-10}),
    "Q4_K": (12, 256, 144, {0: 2**-12, 2: 2**-9}),
    "Q5_K": (13, 256, 176, {0: 2**-13, 2: 2**-9}),
    "Q6_K": (14, 256, 210, {208: 2**-14}),
    "TQ1_0": (34, 256, 54, {52: 2**-4}),
    "TQ2_0": (35, 256, 66, {64: 2**-4}),
    "Q1_0": (41, 128, 18, {0: 2**-4}),
    "Q2_0": (42, 64, 18, {0: 2**-4}),
    "PQ2_0": (142, 128, 34, {0: 2**-4}),
}
DENSE = {"F32": (0, np.float32), "F16": (1, np.float16), "BF16": (30, ml_dtypes.bfloat16)}
I2_S = 36


def random_bytes(name, *shape):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.uint8).reshape(shape)


def floats(name, *shape):
    """Gains from 0.5 to 1.5, and other values within 0.25 of zero. Each is exact in float32."""
    units = random_bytes(name, *shape, 2).view("<i2")[..., 0].astype(np.float32) / 2**16
    return units + 1 if len(shape) == 1 and name.endswith("weight") else units / 2


def packed_trits(name, *shape):
    """Bytes of four 2-bit codes, each 0, 1 or 2."""
    codes = random_bytes(name, 4, *shape) % 3
    return codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6


def decoder_shapes(family, naming, width, layers, tied=False):
    head, mlp = width // HEADS, 2 * width
    layer = {
        "attention_norm": (width,),
        "query": (width, width),
        "key": (KV_HEADS * head, width),
        "value": (KV_HEADS * head, width),
        "output": (width, width),
        "mlp_norm": (width,),
        "gate": (mlp, width),
        "up": (mlp, width),
        "down": (width, mlp),
    }
    if family == "qwen3":
        layer |= {"query_norm": (head,), "key_norm": (head,)}
    if family.startswith("bitnet"):
        layer |= {"attention_sub_norm": (width,), "mlp_sub_norm": (mlp,)}
    stems = {role: names[naming] for role, names in STEMS.items()}
    shapes = {f"{stems['embedding']}.weight": (len(TOKENS), width), f"{stems['norm']}.weight": (width,)}
    if not tied:
        shapes[f"{stems['head']}.weight"] = (len(TOKENS), width)
    for index in range(layers):
        for role, shape in layer.items():
            stem = f"{stems['layer']}.{index}.{LAYER[role][naming]}"
            shapes[f"{stem}.weight"] = shape
            if family.lower() in ("qwen2", "dream") and role in ("query", "key", "value"):
                shapes[f"{stem}.bias"] = shape[:1]
    return shapes


def write_decoder(folder, family, kind="F32", layers=2, ternary=False, **settings):
    """Write a folder of safetensors. `settings` go into config.json."""
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    keys += ["num_key_value_heads", "max_position_embeddings"]
    if family == "llada":
        keys = ["d_model", "mlp_hidden_size", "n_layers", "n_heads", "n_kv_heads", "max_sequence_length"]
    config = dict(zip(keys, (64, 128, layers, HEADS, KV_HEADS, CONTEXT), strict=True))
    config |= {"model_type": family, "head_dim": 16, "rms_norm_eps": 1e-5, "rope_theta": 5e4, **settings}
    naming = LLADA if family == "llada" else TRANSFORMERS
    bitnet = config.get("quantization_config")
    weights = {}
    for name, shape in decoder_shapes(family, naming, 64, layers, config.get("tie_word_embeddings")).items():
        weights[name] = floats(name, *shape).astype(DENSE[kind][1])
        if not name.endswith("_proj.weight"):
            continue
        if ternary:
            weights[name] = (random_bytes(name, *shape) % 3).astype(np.float32) / 8 - 0.125
        if bitnet and bitnet.get("quantization_mode") != "online":
            weights[name] = packed_trits(name, shape[0] // 4, shape[1])
            weights[f"{name}_scale"] = np.float32([0.15 if "linear_class" in bitnet else 7])
        if bitnet and bitnet.get("use_rms_norm"):
            norm = name.replace(".weight", ".rms_norm.weight")
            weights[norm] = floats(norm, shape[1])
    return _write_folder(folder, config, weights)


def write_roberta(folder):
    config = {"model_type": "roberta", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config |= {"num_attention_heads": HEADS, "max_position_embeddings": CONTEXT + 2, "layer_norm_eps": 1e-5}
    tables = {"word": len(TOKENS), "position": CONTEXT + 2, "token_type": 1}
    shapes = {f"roberta.embeddings.{name}_embeddings.weight": (rows, 64) for name, rows in tables.items()}
    shapes["lm_head.bias"] = (len(TOKENS),)
    layer = {
        f"attention.{name}": (64, 64) for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    layer |= {"intermediate.dense": (128, 64), "output.dense": (64, 128)}
    layer |= {"attention.output.LayerNorm": (64,), "output.LayerNorm": (64,)}
    biased = {"roberta.embeddings.LayerNorm": (64,), "lm_head.dense": (64, 64), "lm_head.layer_norm": (64,)}
    for index in range(2):
        biased |= {f"roberta.encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return _write_folder(folder, config, {name: floats(name, *shape) for name, shape in shapes.items()})


def _write_folder(folder, config, weights):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    files = {
        "config.json": config | {"vocab_size": len(TOKENS), "mask_token_id": MASK},
        "tokenizer_config.json": {"eos_token": "</s>"},
        "tokenizer.json": {
            "added_tokens": [{"id": index, "content": token} | flags for index, token in enumerate(CONTROLS)],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights, folder / "model.safetensors")
    return folder


def write_gguf(folder, family, kind, slow_rope=False):
    """Write a GGUF file of one layer, whose projections are of the type `kind`."""
    width = 64 if kind in DENSE else 256
    writer = gguf.GGUFWriter(folder / "model.gguf", family)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e4)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3 if token in CONTROLS else 1 for token in TOKENS])
    writer.add_token_merges(MERGES)
    writer.add_mask_token_id(MASK)

    shapes = decoder_shapes(family, GGUF, width, 1, tied=family.startswith("bitnet"))
    if slow_rope:
        shapes["rope_freqs.weight"] = (width // HEADS // 2,)
    for name, shape in shapes.items():
        stored = "F32" if len(shape) == 1 else "F16" if kind == "I2_S" and "blk" not in name else kind
        number, data = _encode(name, shape, stored)
        writer.add_tensor(name, data.view(np.int8))
        info = writer.tensors[0][name]  # `gguf` does not know every type
        info.dtype = number
        info.shape = shape
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def _encode(name, shape, kind):
    if kind in DENSE:
        return DENSE[kind][0], floats(name, *shape).astype(DENSE[kind][1])
    if kind == "I2_S":
        trailer = np.array([0.0625] + [0] * 7, "<f4").view(np.uint8)
        return I2_S, np.concatenate([packed_trits(name, math.prod(shape) // 4), trailer])
    number, weights, size, scales = BLOCKS[kind]
    count = math.prod(shape) // weights
    blocks = (packed_trits if kind.endswith("Q2_0") else random_bytes)(name, count, size).copy()
    if kind == "Q8_0":
        blocks[blocks == 0x80] = 0  # no quantiser writes -128
    for offset, scale in scales.items():
        blocks.view("<f2")[:, offset // 2] = scale * floats(f"{name}.{offset}.weight", count)
    return number, blocks
