"""Each family, from a folder and from GGUF, has transformers' logits on a text of many windows."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_families
from tiny_families import CONFIGS, GGUF_ARCHITECTURES, ORIGINAL_CONTEXT, WRAPPERS, worst_error
from tiny_models import TOKENS

from tritspec import LLM, Error
from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.formats.families import config_from_json
from tritspec.tools.formats.model import open_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPT = np.random.default_rng(0).integers(1, len(TOKENS), size=3 * ORIGINAL_CONTEXT + 5).tolist()
BOUND = 0.01


def our_logits(checkpoint, prompt=PROMPT):
    """In two steps, so that the second reads the cache."""
    [model] = load_models(get_backend("numpy"), [ModelPlan(checkpoint, context=len(prompt))])
    logits = []
    for chunk in prompt[:-20], prompt[-20:]:
        logits.append(model.step(chain(chunk, logits=len(chunk))).logits.copy())
        model.cache.commit(0, range(len(chunk)))
    return np.concatenate(logits)


def their_logits(folder, prompt=PROMPT, multimodal=False):
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt])).logits[0].numpy()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A family's folder, and transformers' logits for it."""

    @cache
    def make(name, **options):
        folder = tiny_families.write_folder(tmp_path_factory.mktemp(name), name, **options)
        return folder, their_logits(folder, multimodal=name in WRAPPERS)

    return make


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_within_one_percent_of_transformers(published, name):
    folder, expected = published(name)
    assert worst_error(our_logits(open_model(folder, "none").checkpoint), expected) < BOUND


@pytest.mark.parametrize("name", GGUF_ARCHITECTURES)
def test_so_are_those_of_its_gguf_file(published, name, tmp_path):
    _, expected = published(name, float8=False)
    path = tiny_families.write_gguf(tmp_path / "model.gguf", name)
    assert worst_error(our_logits(open_model(path).checkpoint), expected) < BOUND


@pytest.mark.parametrize("name", CONFIGS)
def test_so_are_those_of_the_folder_that_transformers_saves(published, name, tmp_path):
    folder, expected = published(name, float8=False)
    kind = transformers.AutoModelForImageTextToText if name in WRAPPERS else transformers.AutoModelForCausalLM
    tiny_families.write_folder(tmp_path, name)  # for its tokenizer
    kind.from_pretrained(folder, dtype=torch.float32).save_pretrained(tmp_path)
    assert worst_error(our_logits(open_model(tmp_path, "none").checkpoint), expected) < BOUND


def test_float8_with_a_scale_for_each_block(published):
    folder, expected = published("qwen2-yarn", float8=True, block=(16, 32))
    assert worst_error(our_logits(open_model(folder, "none").checkpoint), expected) < BOUND


def test_longrope_takes_its_short_factors_in_a_short_context(published, tmp_path):
    folder, _ = published("phi4-mini")
    prompt = PROMPT[:ORIGINAL_CONTEXT]
    expected = their_logits(folder, prompt)
    for path in folder, tiny_families.write_gguf(tmp_path / "model.gguf", "phi4-mini"):
        short, long = (open_model(path, "none", context=ORIGINAL_CONTEXT + more) for more in (0, 1))
        assert worst_error(our_logits(short.checkpoint, prompt), expected) < BOUND
        assert worst_error(our_logits(long.checkpoint, prompt), expected) > 5 * BOUND


MISTAKES = [
    ("mistral", {"windows": (9, 9)}),
    ("ministral", {"windows": (8, 0)}),
    ("ministral3", {"query_growth": None}),
    ("ministral3", {"attention_factor": 1.2}),
    ("qwen2-yarn", {"attention_factor": 1.0}),
    ("smollm3", {"nope_layers": ()}),
    ("granite", {"embedding_scale": 1.0}),
    ("granite", {"attention_scale": None}),
    ("granite", {"residual_scale": 1.0}),
    ("granite", {"logit_divisor": 1.0}),
    ("granite4-nope", {"nope_layers": (0,)}),
    ("phi3", {"windows": ()}),
    ("phi4-mini", {"attention_factor": 1.0}),
    ("gemma3", {"logit_cap": None}),
    ("gemma3", {"embedding_scale": 7.0}),
    ("gemma3", {"rope_frequencies": (0.0,) * 16}),
    ("gemma3", {"windows": (8,) * 6}),
    ("gemma3-multimodal", {"attention_scale": None}),
    ("gpt2", {"biases": ("query", "key", "value", "output", "down")}),
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_every_feature_matters(published, name, mistake):
    folder, expected = published(name)
    checkpoint = open_model(folder, "none").checkpoint
    wrong = replace(checkpoint, config=replace(checkpoint.config, **mistake))
    assert worst_error(our_logits(wrong), expected) > 2 * BOUND


@pytest.mark.parametrize("name", CONFIGS)
def test_absent_keys_take_the_defaults_of_transformers(name):
    stated = {"model_type": CONFIGS[name]["model_type"]}
    if stated["model_type"] == "granitemoehybrid":
        stated |= {"num_local_experts": 0, "layer_types": ["attention"] * 32}
    spelt_out = transformers.AutoConfig.for_model(**stated).to_dict()
    assert config_from_json(Path("config.json"), stated) == config_from_json(Path("config.json"), spelt_out)


@pytest.mark.slow
def test_the_published_gpt2_has_the_logits_and_the_perplexity_of_transformers():
    try:
        llm = LLM("openai-community/gpt2", quant="none", draft="none")
    except Error as reason:
        pytest.skip(f"the hub's model is not at hand: {reason}")
    with llm:
        folder = open_model("openai-community/gpt2", "none").path
        text = (Path(__file__).parents[3] / "LICENSE").read_text("utf-8")
        tokens = llm.tokenize(text)
        assert tokens == transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
        tokens = tokens[:1024]
        ours = llm.logits(tokens)
    theirs = their_logits(folder, tokens)
    # A row's logits share an offset of about -100, which softmax ignores and a float16 KV cache moves.
    ours, theirs = (logits - logits.mean(axis=1, keepdims=True) for logits in (ours, theirs))
    assert worst_error(ours, theirs) < 2 * BOUND
    assert np.array_equal(ours.argmax(axis=1), theirs.argmax(axis=1))

    def perplexity(logits):
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(tokens[1:]))
        return float(loss.exp())

    assert perplexity(ours) == pytest.approx(perplexity(theirs), rel=1e-3)
