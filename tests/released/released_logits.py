"""The models whose logits are pinned, and how each is run."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
from released_files import BLOCKS, DENSE, write_decoder, write_gguf, write_roberta

from tritspec import LLM
from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import Row
from tritspec.tools.formats.model import open_model

SAMPLES = Path(__file__).with_name("samples")
IDS = [0, 76, 262, 3, 150, 263, 9, 3, 101]
SMOL_TEXT = "In 1969, Apollo 11 flew 384,400 km.\n\n  Café ☕ costs $3.50!<|im_end|>"
SMOL_QUANTS = ("q8_0", "q4_0", "none")
CORPUS = "the thin tin in the bin; the tin in the thin bin\n" * 3
QUANTIZED = ("ternary3", "complex2")

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
BITNET = {"quant_method": "bitnet"}
AUTO = BITNET | {"linear_class": "autobitlinear"}

llama = partial(write_decoder, family="llama")
bitnet = partial(write_decoder, family="bitnet", tie_word_embeddings=True)
FOLDERS = {
    "llama": llama,
    "llama F16": partial(llama, kind="F16"),
    "llama BF16": partial(llama, kind="BF16"),
    "llama exactly ternary": partial(llama, ternary=True),
    "llama linear RoPE": partial(llama, rope_scaling={"type": "linear", "factor": 4}),
    "llama 3": partial(llama, rope_scaling=LLAMA3, tie_word_embeddings=True),
    "llama bitlinear": partial(llama, quantization_config=BITNET),
    "llama bitlinear with norms": partial(llama, quantization_config=BITNET | {"use_rms_norm": True}),
    "qwen2": partial(write_decoder, family="qwen2"),
    "qwen3": partial(write_decoder, family="qwen3"),
    "bitnet": partial(bitnet, quantization_config=AUTO),
    "bitnet online": partial(bitnet, quantization_config=AUTO | {"quantization_mode": "online"}),
    "llada": partial(write_decoder, family="llada"),
    "dream": partial(write_decoder, family="Dream"),
    "roberta": write_roberta,
}
GGUF_FILES = [
    *[("llama", kind) for kind in (*DENSE, *BLOCKS, "I2_S")],
    *[(family, "F16") for family in ("qwen2", "qwen3", "bitnet", "llada", "dream")],
    *[(family, "I2_S") for family in ("bitnet-b1.58", "bitnet-25")],
]
WRITERS = {
    **FOLDERS,
    **{f"{family} GGUF {kind}": partial(write_gguf, family=family, kind=kind) for family, kind in GGUF_FILES},
    "llama 3 GGUF F16": partial(write_gguf, family="llama", kind="F16", slow_rope=True),
    **{f"quantised {quant}": lambda _, quant=quant: SAMPLES / quant for quant in QUANTIZED},
}

# A case is a model, and the options that it is loaded with.
CASES = {name: (name, {}) for name in WRITERS}
for name in "llama", "llama BF16", "llama GGUF F16", "qwen2", "qwen3", "llada", "dream", "roberta":
    CASES |= {f"{name}, as {quant}": (name, {"quant": quant}) for quant in ("q4_0", "none")}
CASES |= {
    f"llama GGUF F16, as {quant}": ("llama GGUF F16", {"quant": quant}) for quant in ("q8_0", "fairy2i")
}
CASES["llama, as fairy2i"] = ("llama", {"quant": "fairy2i"})
for name in "bitnet", "llama GGUF TQ2_0", "quantised ternary3", "quantised complex2":
    CASES[f"{name}, with float inputs"] = (name, {"inputs": "float"})


def tiny_hash(case, folder, backend="numpy"):
    name, options = CASES[case]
    path = WRITERS[name](folder)
    if not name.startswith(("llada", "dream", "roberta")):
        return _hash(LLM(path, backend=backend, threads=1, draft="none", **options).logits(IDS))
    checkpoint = open_model(path, mask_predictor=True, **options).checkpoint
    [model] = load_models(get_backend(backend), [ModelPlan(checkpoint, len(IDS))], 1)
    rows = [Row(token, 0, index - 1, logits=True, visible=len(IDS)) for index, token in enumerate(IDS)]
    return _hash(model.step(rows).logits)


def smol_results(model, quant):
    llm = LLM(model, quant, context=64, draft="none")
    ids = llm.tokenize(SMOL_TEXT)
    return {"ids": " ".join(map(str, ids)), "logits": _hash(llm.logits(ids))}


def _hash(logits):
    assert np.isfinite(logits).all()
    assert len(np.unique(logits)) > logits.size // 2, "logits that repeat would hide a change"
    return hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest()[:32]
