"""What generation_config.json and GGUF's keys say about choosing tokens."""

import json
import math

import pytest
from tiny_models import END, write_folder, write_gguf
from tiny_predictors import write_dream

from tritspec import Error, SamplingParams
from tritspec.tools.formats.generation import SAMPLING, GenerationSettings
from tritspec.tools.formats.model import open_model


@pytest.fixture
def opened(tmp_path):
    def opened(generation, **config):
        write_folder(tmp_path, **config)
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return open_model(tmp_path)

    return opened


@pytest.mark.parametrize(
    ("generation", "sampling"),
    [
        ({"bos_token_id": 1, "max_length": 2048, "max_new_tokens": 9, "top_p": None}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20.0}, {"temperature": 0.6, "top_k": 20}),
        ({"top_k": -1, "repetition_penalty": 1.05}, {"top_k": 0, "repetition_penalty": 1.05}),
        ({"do_sample": False, "temperature": 0.6, "typical_p": 0.5}, {"temperature": 0}),
        (
            {
                "num_beams": 1,
                "no_repeat_ngram_size": 0,
                "min_length": 0,
                "typical_p": 1.0,
                "bad_words_ids": None,
            },
            {},
        ),
    ],
)
def test_sampling_values(opened, generation, sampling):
    assert opened(generation).generation == GenerationSettings(sampling)


def test_the_ranges_are_those_of_sampling_params():
    for name, (_, low, high) in SAMPLING.items():
        assert getattr(SamplingParams(**{name: low}), name) == low
        if high < math.inf:
            assert getattr(SamplingParams(**{name: high}), name) == high


@pytest.mark.parametrize("odd", [{"typical_p": 0.5}, {"eta_cutoff": 0.1}, {"top_p": 7}, {"top_k": "many"}])
def test_a_sampler_that_cannot_be_followed_is_held_for_the_server(opened, odd):
    generation = opened({"do_sample": True, "temperature": 0.5} | odd).generation
    assert generation.sampling == {"temperature": 0.5}
    assert f"generation_config.json: {next(iter(odd))}" in generation.sampling_refusal


def test_bans(opened):
    stated = {"suppress_tokens": [9, 9999], "bad_words_ids": [[7], [END], [5, END], [4, 9999]]}
    generation = opened(stated | {"begin_suppress_tokens": [END, -1]}).generation
    assert generation.banned == ((5, END), (7,), (9,))  # transformers never bans an end token as a bad word
    assert generation.banned_first == {END}


def test_config_json_counts_only_without_a_generation_config(opened):
    legacy = {"suppress_tokens": [9], "eos_token_id": 28}
    model = opened(None, **legacy)
    assert model.generation.banned == ((9,),)
    assert 28 in model.end_tokens
    model = opened({"eos_token_id": [30]}, **legacy)
    assert model.generation.banned == ()
    assert model.end_tokens == model.tokenizer.end_tokens | {30}
    assert 28 in opened({}, **legacy).end_tokens  # nothing outranks it here


def test_a_stop_string_that_is_a_token_ends_the_text(opened):
    assert 1 in opened({"stop_strings": ["<|im_start|>"]}).end_tokens


@pytest.mark.parametrize(
    "stated",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"sequence_bias": [[[5], -2.0]]},
        {"forced_bos_token_id": 0},
        {"min_new_tokens": 5},
        {"min_length": 30},
        {"stop_strings": "\n\n"},
        {"bad_words_ids": [5, 6]},
        {"suppress_tokens": ["a"]},
        {"suppress_tokens": list(range(272))},
    ],
    ids=lambda stated: next(iter(stated)),
)
def test_a_key_that_cannot_be_obeyed_is_refused_by_name(opened, stated):
    with pytest.raises(Error, match=rf"generation_config\.json.* {next(iter(stated))}"):
        opened(stated)


def test_a_mask_predictor_is_refused_with_a_ban_and_not_with_its_own_sampling(tmp_path):
    path = write_dream(tmp_path) / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.0, "alg": "origin", "steps": 512, "top_p": None}))
    assert open_model(tmp_path, mask_predictor=True).generation == GenerationSettings()
    path.write_text(json.dumps({"suppress_tokens": [9]}))
    with pytest.raises(Error, match="suppress_tokens"):
        open_model(tmp_path, mask_predictor=True)


def test_gguf_keys(tmp_path):
    def edit(writer):
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", 20)
        writer.add_float32("general.sampling.penalty_repeat", 1.05)
        writer.add_array("tokenizer.ggml.suppress_tokens", [9, 9999])

    generation = open_model(write_gguf(tmp_path / "m.gguf", edit=edit)).generation
    sampling = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert generation == GenerationSettings(sampling, banned=((9,),))
    path = write_gguf(
        tmp_path / "n.gguf", edit=lambda writer: writer.add_int32("general.sampling.mirostat", 2)
    )
    assert "mirostat = 2" in open_model(path).generation.sampling_refusal
