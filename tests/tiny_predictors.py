"""Tiny random mask predictors, in the files that their makers publish. Needs no torch."""

import json

import gguf
import numpy as np
import tiny_models
from safetensors.numpy import load_file, save_file
from tiny_models import MERGES, TOKENS

MASK = len(TOKENS)
VOCABULARY = MASK + 4  # the last ids are padding
TWINS = {"llada": "llama", "dream": "qwen2"}  # the causal families with the same layers

LLADA_PARTS = {
    "model.embed_tokens": "model.transformer.wte",
    "model.layers": "model.transformer.blocks",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def write_twin(path, family, **overrides):
    """The weights of a LLaDA or a Dream, in a folder that transformers can load."""
    return tiny_models.write_folder(path, TWINS[family], vocab_size=VOCABULARY, **overrides)


def write_llada(path, **overrides):
    twin = json.loads((write_twin(path, "llada", **overrides) / "config.json").read_text())
    config = {
        "architectures": ["LLaDAModelLM"],
        "model_type": "llada",
        "d_model": twin["hidden_size"],
        "n_layers": twin["num_hidden_layers"],
        "n_heads": twin["num_attention_heads"],
        "n_kv_heads": twin["num_key_value_heads"],
        "mlp_hidden_size": twin["intermediate_size"],
        "max_sequence_length": twin["max_position_embeddings"],
        "embedding_size": VOCABULARY,
        "block_type": "llama",
        "weight_tying": False,
        "include_bias": False,
        "mask_token_id": MASK,
        **{key: twin[key] for key in ("vocab_size", "rope_theta", "rms_norm_eps", "eos_token_id")},
    }
    (path / "config.json").write_text(json.dumps(config))
    weights = load_file(path / "model.safetensors")
    save_file({_llada_name(name): weight for name, weight in weights.items()}, path / "model.safetensors")
    return path


def _llada_name(name):
    for theirs, own in LLADA_PARTS.items():
        name = name.replace(theirs, own)
    return name


def write_dream(path, **overrides):
    """Its tokenizer is a vocabulary and a list of merges, with no tokenizer.json."""
    config = json.loads((write_twin(path, "dream", **overrides) / "config.json").read_text())
    config |= {"architectures": ["DreamModel"], "model_type": "Dream", "mask_token_id": MASK}
    (path / "config.json").write_text(json.dumps(config))

    (path / "tokenizer.json").unlink()
    (path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(TOKENS)}))
    (path / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    added = {index: {"content": token, "special": True} for index, token in enumerate(tiny_models.CONTROLS)}
    settings = json.loads((path / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "DreamTokenizer", "added_tokens_decoder": added}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def write_gguf(path, family):
    """As llama.cpp's converter would: only LLaDA has interleaved heads, and a key for the shift."""
    config = tiny_models.make_config(TWINS[family], vocab_size=VOCABULARY)
    writer = gguf.GGUFWriter(path, family)
    tiny_models.add_settings(writer, config)
    tiny_models.add_tokenizer(writer, VOCABULARY)
    writer.add_causal_attention(False)
    writer.add_mask_token_id(MASK)
    if family == "llada":
        writer.add_diffusion_shift_logits(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in tiny_models.make_weights(config).items():
        if family == "llada":
            name = _llada_name(name)
            if ".q_proj." in name or ".k_proj." in name:
                weight = (
                    weight.reshape(-1, 2, head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
                )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_roberta(path, **overrides):
    path.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["RobertaForMaskedLM"],
        "model_type": "roberta",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 2 + 160,
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
    } | overrides
    (path / "config.json").write_text(json.dumps(config))
    save_file(_roberta_weights(config), path / "model.safetensors", metadata={"format": "pt"})

    (path / "tokenizer.json").write_text(json.dumps(_roberta_tokenizer()))
    (path / "tokenizer_config.json").write_text("{}")
    return path


def _roberta_tokenizer():
    """The contents of tokenizer.json, written out because versions of `tokenizers` build it differently."""
    spellings = ["<s>", "<pad>", "</s>", *TOKENS[3:], "<mask>"]
    ids = {token: index for index, token in enumerate(spellings)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    offsets = {"add_prefix_space": False, "trim_offsets": True}
    byte_level = {"type": "ByteLevel", "use_regex": True, **offsets}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags}
            for token in ("<s>", "<pad>", "</s>", "<mask>")
        ],
        "pre_tokenizer": byte_level,
        "post_processor": {"type": "RobertaProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0], **offsets},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": MERGES},
    }


def _roberta_weights(config):
    rng, width, mlp_width = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    weights = {"lm_head.bias": rng.normal(0, 0.3, VOCABULARY)}
    tables = {"word": VOCABULARY, "position": config["max_position_embeddings"], "token_type": 1}
    for name, rows in tables.items():
        weights[f"roberta.embeddings.{name}_embeddings.weight"] = rng.normal(0, 0.25, (rows, width))

    shapes = {
        "roberta.embeddings.LayerNorm": (width,),
        "lm_head.dense": (width, width),
        "lm_head.layer_norm": (width,),
    }
    layer = {
        **{
            f"attention.{name}": (width, width)
            for name in ("self.query", "self.key", "self.value", "output.dense")
        },
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (mlp_width, width),
        "output.dense": (width, mlp_width),
        "output.LayerNorm": (width,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"roberta.encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        weight = rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, shape[1] ** -0.5, shape)
        weights |= {f"{name}.weight": weight, f"{name}.bias": rng.normal(0, 0.1, shape[0])}
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


WRITERS = {"roberta": write_roberta, "llada": write_llada, "dream": write_dream}
