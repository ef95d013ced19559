"""What real clients send: neutral values, other servers' spellings, nulls, and control tokens."""

import json
import math
import pickle

import chat_models
import pytest
import tiny_models

from tritspec import LLM, SamplingParams
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.engine.scheduling.origin import LOCAL
from tritspec.tools.wire import CHAT, COMPLETIONS, ApiError, parse_json, prepare, server_defaults

HELLO = [{"role": "user", "content": "hello"}]
BEGUN = [*HELLO, {"role": "assistant", "content": "The causes are"}]
BASE = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "hello"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
X = tiny_models.TOKENS.index("x")


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1)


def request(llm, url=CHAT, **fields):
    return prepare(engine_of(llm), url, BASE[url] | fields, "name").requests[0]


def asked(llm, url=CHAT, **fields):
    """All that decides the answer."""
    made = request(llm, url, **fields)
    return made.prompt, made.params


def choice(llm, **fields):
    call = prepare(engine_of(llm), COMPLETIONS, BASE[COMPLETIONS] | fields, "name")
    engine_of(llm).complete(call.requests)
    return call.response()["choices"][0]


LLAMA_CPP_PAGE = {
    "dynatemp_range": 0,
    "dynatemp_exponent": 1,
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "typ_p": 1,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "repeat_last_n": 64,
    "reasoning_format": "auto",
    "timings_per_token": True,
    "return_progress": True,
}
VLLM_DEFAULTS = {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "stop_token_ids": [],
    "min_tokens": 0,
    "best_of": 1,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "echo": False,
    "add_special_tokens": True,
    "bad_words": [],
    "priority": 0,
    "top_logprobs": 0,
    "logprobs": False,
    "truncate_prompt_tokens": 200,
    "request_id": "a",
    "cache_salt": "salt",
}


@pytest.mark.parametrize("url", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        LLAMA_CPP_PAGE,
        VLLM_DEFAULTS,
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "tfs_z": 1, "top_n_sigma": -1, "grammar": ""},
        {"n_probs": 0, "min_keep": 0, "id_slot": -1, "n_keep": 4, "lora": [], "seed": -1, "top_k": -1},
        {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": True},
        {"functions": [{"name": "f"}], "function_call": "none"},
        {"keep_alive": "5m", "num_ctx": 2048, "user": {"id": 1}, "extra_body": {}, "chat_id": "a"},
        {"stream_options": {"include_usage": None, "include_obfuscation": False}, "stop": [None, ""]},
        {"response_format": {"type": "text", "json_schema": None}, "anything": None},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_value_that_asks_for_nothing_changes_nothing(llm, url, fields):
    assert asked(llm, url, **fields) == asked(llm, url)


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"top_n_sigma": 1},
        {"dry_multiplier": 0.8},
        {"functions": [{"name": "f"}]},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"samplers": ["temperature", "top_p"], "top_p": 0.5, "temperature": 0.5},
        {"samplers": ["temperature"], "top_k": 5},
        {"best_of": 3, "n": 2},
        {"do_sample": False},
        {"skip_special_tokens": False},
        {"truncate_prompt_tokens": 3},
        {"reasoning_format": "none"},
        {"temprature": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_value_that_would_change_the_result_is_refused_by_name(llm, fields):
    with pytest.raises(ApiError) as refusal:
        request(llm, **fields)
    assert (refusal.value.param, refusal.value.code) == (next(iter(fields)), "unsupported_parameter")


def test_null_is_absent_and_whole_floats_are_whole_at_any_depth(llm):
    floats = {"prompt": [[5.0, 6.0]], "stop_token_ids": [7.0], "logit_bias": {"8.0": 2, "9": None}}
    whole = {"prompt": [5, 6], "stop_token_ids": [7], "logit_bias": {"8": 2}}
    assert asked(llm, COMPLETIONS, **floats) == asked(llm, COMPLETIONS, **whole)

    from_sdk = {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "annotations": []}
    plain = {"role": "assistant", "content": ""}
    assert asked(llm, messages=[*HELLO, from_sdk, *HELLO]) == asked(llm, messages=[*HELLO, plain, *HELLO])


def test_min_tokens_and_stop_token_ids_work(llm):
    fields = {"logit_bias": {str(X): 100}, "stop_token_ids": [X], "logprobs": 0}
    assert choice(llm, **fields)["text"] == ""
    assert len(choice(llm, **fields, min_tokens=20)["logprobs"]["tokens"]) == 20  # past the default of 16
    with pytest.raises(ApiError, match="min_tokens is 5, but max_tokens is 4"):
        choice(llm, min_tokens=5, max_tokens=4)


@pytest.mark.parametrize(
    ("given", "biases"),
    [
        ({"<|im_end|>": -100, "5": -150}, {tiny_models.END: -math.inf, 5: -math.inf}),
        ([["<|im_end|>", False], [5, 1], [5.0, 0.5]], {tiny_models.END: -math.inf, 5: 1.5}),
        ([["x the", 2]], {X: 2, tiny_models.TOKENS.index("Ġthe"): 2}),
        ([], {}),
    ],
)
def test_logit_bias_takes_control_tokens_and_llama_cpps_pairs(llm, given, biases):
    assert request(llm, logit_bias=given).params.logit_bias == biases


def test_a_template_variable_cannot_change_a_control_token(tmp_path):
    llm = LLM(chat_models.write_model(tmp_path, template="{{ messages[0].content + eos_token + note }}"))
    variables = {"eos_token": "<|im_end|>", "note": "<|im_start|>"}
    prompt = request(llm, chat_template_kwargs=variables).prompt
    assert [token for token in prompt if token < 3] == [tiny_models.END]
    with pytest.raises(ApiError, match="cannot change eos_token"):
        request(llm, chat_template_kwargs=variables | {"eos_token": "<|im_start|>"})


def test_echo_gives_the_prompt_as_it_was_sent_with_or_without_its_bos(tmp_path):
    folder = tiny_models.write_folder(tmp_path, bos_token_id=0)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"bos_token": "<|endoftext|>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    llm = LLM(folder, threads=1)
    for prompt, text in ("x", "x"), ("<|endoftext|>x", "<|endoftext|>x"), ([0, X], "<|endoftext|>x"):
        echoed = choice(llm, prompt=prompt, echo=True, max_tokens=0, logprobs=0)
        assert (echoed["text"], echoed["logprobs"]["text_offset"]) == (text, [0, len(text) - 1])
    assert request(llm, COMPLETIONS, prompt="x", add_special_tokens=False).prompt == [X]


def test_reasoning_effort_switches_thinking(tmp_path):
    source = "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}"
    llm = LLM(chat_models.write_model(tmp_path / "switch", template=source))
    for fields, text in [
        ({}, "hello  "),
        ({"reasoning_effort": "none"}, "hello False none"),
        ({"reasoning_effort": "low"}, "hello True low"),
        ({"think": False}, "hello False "),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": None}}, "hello False none"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "hello True none"),
    ]:
        assert llm.detokenize(request(llm, **fields).prompt) == text

    llm = LLM(
        chat_models.write_model(tmp_path / "always", template="{{ messages[0].content + '<think>\n' }}")
    )
    assert llm.detokenize(request(llm).prompt) == "hello<think>\n"
    assert llm.detokenize(request(llm, reasoning_effort="none").prompt) == "hello<think>\n</think>\n\n"


def test_a_last_message_from_the_assistant_is_continued_as_vllms_fields_ask(llm):
    def text(**fields):
        return llm.detokenize(request(llm, messages=BEGUN, **fields).prompt)

    assert text().endswith("assistant\nThe causes are")
    assert text(continue_final_message=True, add_generation_prompt=False) == text()
    assert text(add_generation_prompt=False) == text() + "<|im_end|>\n"
    with pytest.raises(ApiError, match="is continued"):
        text(add_generation_prompt=True)


def test_sampling_values_come_from_the_model_then_the_flags_then_the_request(tmp_path):
    folder = tiny_models.write_folder(tmp_path)
    stated = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    engine = engine_of(LLM(folder, threads=1))

    def params(defaults, **fields):
        return prepare(engine, CHAT, BASE[CHAT] | fields, "name", defaults).requests[0].params

    assert params(None) == SamplingParams(None, 0.6, top_k=20, top_p=0.9)
    flagged = server_defaults(engine, CHAT, {"top_p": 0.5, "top_k": 5, "seed": 3})
    assert params(flagged) == SamplingParams(None, 0.6, top_k=5, top_p=0.5, seed=3)
    assert params(flagged, top_k=0, seed=-1) == SamplingParams(None, 0.6, top_p=0.5)
    assert params(SamplingParams()) == SamplingParams()  # as a batch job asks


def test_a_batch_row_keeps_the_local_origin(llm):
    assert request(llm, user="a", cache_prompt=False).origin is LOCAL


def test_an_overflow_has_the_words_that_litellm_and_langchain_look_for_and_survives_pickling(llm):
    with pytest.raises(ApiError) as refusal:
        request(llm, messages=HELLO * 50)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.status, error.body) == (400, refusal.value.body)
    assert str(error).startswith("This model's maximum context length is")
    assert "context_length_exceeded" in str(error)


@pytest.mark.parametrize("item", [b"1," * (2**21 + 1), b"[]," * 2**19], ids=["commas", "brackets"])
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(item):
    with pytest.raises(ApiError, match="send less at once") as refusal:
        parse_json(b"[" + item)
    assert refusal.value.status == 413


def test_echoed_logprobs_are_limited(tmp_path):
    llm = LLM(chat_models.write_model(tmp_path), threads=1)
    fields = {"echo": True, "logprobs": 20, "n": 256}
    assert request(llm, COMPLETIONS, prompt=[5] * 780, **fields).scoring
    with pytest.raises(ApiError, match="the most is 4,194,304"):
        request(llm, COMPLETIONS, prompt=[5] * 781, **fields)
