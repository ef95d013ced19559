"""Tiny random ternary models: BitNet as transformers stores it, and the ternary GGUF types."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file
from tiny_models import TOKENS, write_folder, write_gguf

from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain

PROMPT = np.random.default_rng(0).integers(len(TOKENS), size=7).tolist()
BITNET = {"model_type": "bitnet", "hidden_act": "relu2"}
TYPE_NUMBERS = {"TQ1_0": 34, "TQ2_0": 35, "I2_S": 36, "Q1_0": 41, "Q2_0": 42, "old Q2_0": 42, "PQ2_0": 142}


def logits(checkpoint, backend="numpy", threads=1):
    [model] = load_models(get_backend(backend), [ModelPlan(checkpoint, context=len(PROMPT))], threads)
    return model.step(chain(PROMPT, logits=len(PROMPT))).logits.copy()


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_bitnet(path, quantization=(), pack=None, **overrides):
    """`quantization` goes into quantization_config, and `pack` turns trits into what is stored."""
    quantization = {"quant_method": "bitnet", **dict(quantization)}
    rng = np.random.default_rng(1)

    def convert(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            stem, master = name.removesuffix(".weight"), weights[name]
            if quantization.get("use_rms_norm"):
                weights[f"{stem}.rms_norm.weight"] = rng.uniform(0.5, 1.5, master.shape[1]).astype(np.float32)
            if quantization.get("quantization_mode") != "online":
                scale = np.abs(master).mean(keepdims=True)[0]
                weights[name] = (pack or pack_bands)(np.clip(np.rint(master / scale), -1, 1))
                weights[f"{name}_scale"] = scale if "linear_class" in quantization else 1 / scale

    return edit_weights(write_folder(path, quantization_config=quantization, **overrides), convert)


def pack_bands(trits):
    bands = np.split((trits + 1).astype(np.uint8), 4)
    return bands[0] | bands[1] << 2 | bands[2] << 4 | bands[3] << 6


def write_ternary_gguf(path, kind, edit=lambda writer: None, **overrides):
    """Returns the file, and the values of each projection under its name in the file."""
    rng, values = np.random.default_rng(2), {}

    def convert(writer):
        for name, info in writer.tensors[0].items():
            if name.startswith("blk.") and len(info.shape) == 2:
                values[name], info.tensor = _encode(rng, kind, info.shape)
                info.dtype, info.nbytes = TYPE_NUMBERS[kind], info.tensor.nbytes
        edit(writer)

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    return write_gguf(path, kind="F16", edit=convert, **sizes | overrides), values


def write_bonsai(path, kind):
    """Qwen3 with YaRN, in which the tied embedding is of that type too."""

    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(64)
        table = writer.tensors[0]["token_embd.weight"]
        _, table.tensor = _encode(np.random.default_rng(3), kind, table.shape)
        table.dtype, table.nbytes = TYPE_NUMBERS[kind], table.tensor.nbytes

    return write_ternary_gguf(path, kind, edit, family="qwen3", tie_word_embeddings=True)[0]


def _encode(rng, kind, shape):
    size = shape[0] * shape[1]
    group = {"TQ1_0": 256, "TQ2_0": 256, "I2_S": size, "Q2_0": 64}.get(kind, 128)
    codes = rng.choice([-1, 1] if kind == "Q1_0" else [-1, 0, 1], (size // group, group))
    scales = rng.uniform(0.04, 0.08, (len(codes), 1)).astype(np.float16)
    values = (codes * scales).astype(np.float32).reshape(shape)
    if kind.startswith("TQ"):
        return values, gguf.quantize(values, gguf.GGMLQuantizationType[kind])
    if kind == "I2_S":
        packed = np.einsum("bgj,g->bj", codes.reshape(-1, 4, 32) + 1, [64, 16, 4, 1]).astype(np.uint8)
        return values, np.concatenate(
            [packed.ravel(), np.pad(scales[0].astype("<f4"), (0, 7)).view(np.uint8)]
        )
    if kind == "Q1_0":
        packed = np.packbits(codes > 0, axis=1, bitorder="little")
    else:
        packed = ((codes.reshape(len(codes), -1, 4) + 1) @ [1, 4, 16, 64]).astype(np.uint8)
    return values, np.hstack([scales.view(np.uint8), packed])
