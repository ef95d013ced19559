"""The hybrids, the mixtures of experts, Gemma 4 and the multi-token head have transformers' logits."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_architectures
from tiny_architectures import CONFIGS, FULL, PROMPT, WRAPPERS, make_weights, reference_logits, text_config
from tiny_families import worst_error

from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.formats.families import config_from_json
from tritspec.tools.formats.model import open_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BOUND = 0.01
# test_architectures.py holds the MXFP4 folder to the dense one, and each GGUF file to its folder.
DENSE = [name for name in CONFIGS if name != "gpt-oss"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A family's folder, transformers' model of it, and that model's logits."""

    @cache
    def make(name):
        folder, plain = (
            tiny_architectures.write_folder(tmp_path_factory.mktemp(name), name, rotated=rotated)
            for rotated in (True, False)
        )
        kind = (
            transformers.AutoModelForImageTextToText
            if name in WRAPPERS
            else transformers.AutoModelForCausalLM
        )
        model = kind.from_pretrained(
            plain, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        with torch.no_grad():
            return folder, model, model(input_ids=torch.tensor([PROMPT])).logits[0].numpy()

    return make


@pytest.mark.parametrize("name", DENSE)
def test_logits_are_within_one_percent_of_transformers(published, name):
    folder, _, expected = published(name)
    assert worst_error(reference_logits(open_model(folder, "none").checkpoint), expected) < BOUND


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", DENSE)
def test_so_are_those_of_the_folders_that_transformers_saves(published, name, as_published, tmp_path):
    _, model, expected = published(name)
    tiny_architectures.write_folder(tmp_path, name, rotated=False)  # for its tokenizer
    model.save_pretrained(tmp_path, save_original_format=as_published)
    assert worst_error(reference_logits(open_model(tmp_path, "none").checkpoint), expected) < BOUND


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("qwen35", {"tiled_heads": True}),
        ("qwen35", {"rope_frequencies": (0.0,) * 8}),
        ("qwen35-moe", {"experts_used": 3}),
        ("qwen3-moe", {"experts_used": 1}),
        ("lfm2-moe", {"expert_scale": 1.0}),
        ("gpt-oss-dense", {"gate_limit": 100.0}),
        ("gpt-oss-dense", {"gate_alpha": 1.0}),
        ("gpt-oss-dense", {"windows": (9, 0)}),
        ("gpt-oss-dense", {"attention_factor": 1.0}),
        ("gemma4", {"logit_cap": None}),
        ("gemma4", {"attention_scale": None}),
        ("gemma4", {"rope_frequencies": tuple(1e4 ** -(np.arange(16) / 16))}),
        ("gemma4", {"windows": (9, 0, 9, 0)}),
    ],
)
def test_every_setting_matters(published, name, mistake):
    folder, _, expected = published(name)
    checkpoint = open_model(folder, "none").checkpoint
    wrong = replace(checkpoint, config=replace(checkpoint.config, **mistake))
    assert worst_error(reference_logits(wrong), expected) > 2 * BOUND


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        *(("qwen35", weight) for weight in ("0.decay", "0.step_bias", "0.key_taps", "0.delta_norm")),
        ("bonsai2", "signs_192"),
        ("lfm2", "0.taps"),
        ("lfm2-moe", "1.router_bias"),
        *(("gpt-oss-dense", weight) for weight in ("0.sinks", "0.router_bias", "0.expert_up_bias")),
        ("gemma4", "layer_projection_norm"),
        *(("gemma4-moe", weight) for weight in ("0.expert_scales", "0.router_norm")),
    ],
)
def test_so_does_the_order_in_each_small_weight(published, name, weight):
    folder, _, expected = published(name)
    checkpoint = open_model(folder, "none").checkpoint
    tensor = checkpoint.tensors[weight]
    backwards = tensor.read(0, tensor.shape[0])[::-1].copy()
    tensors = {**checkpoint.tensors, weight: replace(tensor, read=lambda start, stop: backwards[start:stop])}
    assert worst_error(reference_logits(replace(checkpoint, tensors=tensors)), expected) > 2 * BOUND


@pytest.mark.parametrize("name", ["qwen35", "qwen35-moe", "bonsai2"])
def test_the_multi_token_head_is_a_layer_of_transformers(published, name):
    """transformers ignores the head, so its layer and last norm run as a model of one layer."""
    folder, model, _ = published(name)
    config = text_config(name, num_hidden_layers=1, layer_types=[FULL])
    weights = {key: torch.tensor(each) for key, each in make_weights(name, text_config(name)).items()}
    own = {key.removeprefix("mtp."): each for key, each in weights.items() if key.startswith("mtp.")}
    layer = type(model.get_decoder()).from_pretrained(
        None,
        config=transformers.AutoConfig.for_model(**config),
        state_dict=own | {"embed_tokens.weight": weights["model.embed_tokens.weight"]},
        attn_implementation="eager",
        experts_implementation="eager",
    )

    def normed(x, gain):
        return torch.rms_norm(x, x.shape[-1:], 1 + own[f"pre_fc_norm_{gain}.weight"], config["rms_norm_eps"])

    with torch.no_grad():
        hidden = model.get_decoder()(input_ids=torch.tensor([PROMPT[:-1]])).last_hidden_state
        tokens = layer.embed_tokens(torch.tensor([PROMPT[1:]]))
        joined = torch.cat([normed(tokens, "embedding"), normed(hidden, "hidden")], -1) @ own["fc.weight"].T
        state = layer(inputs_embeds=joined).last_hidden_state[0]
        expected = model.lm_head(state)

    files = open_model(folder, "none")
    plans = [ModelPlan(files.checkpoint, len(PROMPT)), ModelPlan(files.draft_head, len(PROMPT), taps=(0,))]
    _, head = load_models(get_backend("numpy"), plans)
    outputs = head.step(chain(PROMPT[1:], logits=len(PROMPT) - 1), hidden=hidden[0].numpy())
    assert worst_error(outputs.logits, expected.numpy()) < BOUND
    assert worst_error(outputs.hidden[0], state.numpy()) < BOUND


@pytest.mark.parametrize("model_type", sorted({config["model_type"] for config in CONFIGS.values()}))
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    stated = {"model_type": model_type} | ({"norm_topk_prob": True} if model_type == "qwen3_moe" else {})
    spelt_out = transformers.AutoConfig.for_model(**stated).to_dict()
    assert config_from_json(Path("config.json"), stated) == config_from_json(Path("config.json"), spelt_out)
