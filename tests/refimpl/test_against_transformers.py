"""Equality with itself does not make the reference right: transformers is the outside judge."""

from dataclasses import replace

import numpy as np
import pytest
from tiny_models import FAMILIES, TOKENS, write_folder, write_gguf

from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.refimpl.rope import rope_frequencies
from tritspec.tools.formats.model import open_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Three times the context from which the tiny Llama 3 is scaled.
PROMPT = np.random.default_rng(0).integers(len(TOKENS), size=96).tolist()
# Logits have a spread of 2. Our attention rounds to float16, and theirs stays in float32.
BOUND = 0.02


def our_logits(checkpoint):
    """In two steps, so that the second reads the cache."""
    [model] = load_models(get_backend("numpy"), [ModelPlan(checkpoint, context=len(PROMPT))])
    logits = []
    for chunk in PROMPT[:80], PROMPT[80:]:
        logits.append(model.step(chain(chunk, logits=len(chunk))).logits.copy())
        model.cache.commit(0, range(len(chunk)))
    return np.concatenate(logits)


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0].numpy()


@pytest.mark.parametrize("container", ["folder", "F32", "F16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree(tmp_path, family, container):
    folder = write_folder(tmp_path / "folder", family)
    path = folder if container == "folder" else write_gguf(tmp_path / "model.gguf", family, container)
    ours = our_logits(open_model(path, quant="none").checkpoint)
    np.testing.assert_allclose(ours, their_logits(folder), rtol=0, atol=BOUND)


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("llama", {"norm_epsilon": 1e-3}),
        ("llama3", {"rope_frequencies": tuple(rope_frequencies(16, 10_000))}),
        ("qwen2", {"biases": ("query", "value")}),
        ("qwen3", {"head_norms": False}),
    ],
)
def test_the_comparison_notices_a_mistake(tmp_path, family, mistake):
    checkpoint = open_model(write_folder(tmp_path, family), quant="none").checkpoint
    ours = our_logits(replace(checkpoint, config=replace(checkpoint.config, **mistake)))
    assert np.abs(ours - their_logits(tmp_path)).max() > 5 * BOUND
