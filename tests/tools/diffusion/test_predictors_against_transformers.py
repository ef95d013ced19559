"""transformers judges RoBERTa. LLaDA and Dream are its Llama and its Qwen2, with no causal mask."""

import numpy as np
import pytest
from tiny_predictors import MASK, WRITERS, write_gguf, write_roberta, write_twin

from tritspec import Diffuser, Error
from tritspec.refimpl.canvas import Pass
from tritspec.tools.bench.figures.diffusion_peer import transformers_loop
from tritspec.tools.diffusion import DEFAULT_PREDICTOR
from tritspec.tools.formats.model import open_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT = np.random.default_rng(0).integers(3, MASK + 1, size=40).tolist()
BOUND = 0.02  # logits have a spread of 2, and our attention rounds to float16


def our_logits(diffuser, tokens):
    everything = tuple(range(len(tokens)))
    return diffuser._predictor(()).predict(Pass(tuple(tokens), everything, everything))


def their_logits(kind, folder, tokens, **inputs):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0].numpy()


def distance(ours, theirs):
    """Over the tokens that may be written."""
    return np.abs(ours - theirs)[:, np.isfinite(ours[0])].max()


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_llada_and_dream_agree(tmp_path, family, container):
    path = write_gguf(tmp_path / "a.gguf", family) if container == "gguf" else WRITERS[family](tmp_path / "a")
    ours = our_logits(Diffuser(path, quant="none", backend="numpy"), TEXT)

    arguments = transformers.AutoModelForCausalLM, write_twin(tmp_path / "twin", family), TEXT
    theirs = their_logits(*arguments, attention_mask=torch.zeros(1, 1, len(TEXT), len(TEXT)))
    sources = [0, *range(len(TEXT) - 1)] if family == "dream" else range(len(TEXT))
    assert distance(ours, theirs[sources]) < BOUND
    assert distance(ours, their_logits(*arguments)[sources]) > 1  # with the causal mask


def test_a_tiny_roberta_agrees(tmp_path):
    ours = our_logits(Diffuser(write_roberta(tmp_path), quant="none", backend="numpy"), TEXT)
    assert distance(ours, their_logits(transformers.RobertaForMaskedLM, tmp_path, TEXT)) < BOUND


def test_the_benchmarks_peer_writes_the_same_tokens(tmp_path):
    ids, threads = [5, None, 80, None, None, 9], torch.get_num_threads()
    peer = transformers_loop(open_model(write_roberta(tmp_path), mask_predictor=True), threads)
    ours = Diffuser(tmp_path, quant="none", backend="numpy").fill(ids, schedule="llada")
    assert peer(ids) == {"tokens": ours.tokens, "passes": 3, "rows": ours.stats.rows}


@pytest.mark.slow
def test_roberta_base_agrees():
    try:
        folder = open_model(DEFAULT_PREDICTOR, mask_predictor=True).path
    except Error as reason:
        pytest.skip(f"the hub's model is not at hand: {reason}")
    text = "Paris is the <mask> of <mask>, and its river (the Seine) flows to the <mask>."
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    theirs = their_logits(transformers.RobertaForMaskedLM, folder, tokens)
    assert distance(our_logits(Diffuser(folder, quant="none"), tokens), theirs) < 0.05

    # In one pass and in 8 bits, the masks get transformers' own choices.
    filled = Diffuser(folder).fill(text, steps=1)
    assert filled.tokens == theirs.argmax(axis=1)[np.equal(tokens, 50264)].tolist()
    assert filled.stats.rows == len(tokens)
