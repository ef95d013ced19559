"""Bodies in and bodies out, with no HTTP."""

import json
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
from hypothesis import given, settings
from hypothesis import strategies as st

from tritspec import LLM, SamplingParams
from tritspec.tools.engine.engine import JOBS_AHEAD
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.wire import CHAT, COMPLETIONS, ApiError, parse_json, prepare

HELLO = [{"role": "user", "content": "hello"}]
BASE = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "hello"}}
SCORING = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}  # as lm-evaluation-harness sends


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1)


def call(llm, url, **fields):
    return prepare(engine_of(llm), url, BASE[url] | fields, "name")


def answer(llm, url, **fields):
    (finished,) = engine_of(llm).as_finished([call(llm, url, **fields)])
    return json.loads(json.dumps(finished.response(), allow_nan=False))


def test_jobs_come_back_as_they_finish_and_are_read_only_a_little_ahead(llm):
    made = []

    def jobs():
        yield SimpleNamespace(requests=[])
        for tokens in 200, *[1] * 99:
            made.append(call(llm, COMPLETIONS, max_tokens=tokens, ignore_eos=True))
            yield made[-1]

    finished = engine_of(llm).as_finished(jobs())
    assert (next(finished).requests, next(finished), len(made)) == ([], made[1], JOBS_AHEAD)
    finished.close()
    assert all(job.done for job in made)
    with pytest.raises(ApiError, match="cancelled"):
        made[0].response()


@pytest.mark.parametrize("bias", [{}, {str(tiny_models.END): 100}], ids=["a token", "an end token"])
def test_echo_scores_each_token_of_each_prompt_and_one_more(llm, bias):
    stem = np.random.default_rng(0).integers(3, 272, 150).tolist()
    prompts = [[*stem, 7, 8], [*stem, 9], stem, stem, stem[:1], stem[:2]]
    llm.generate(stem, SamplingParams(1))  # a cached prefix must not cost any entries
    response = answer(llm, COMPLETIONS, prompt=prompts, logit_bias=bias, **SCORING)
    assert [choice["index"] for choice in response["choices"]] == list(range(6))
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] >= 3 * 148
    for prompt, choice in zip(prompts, response["choices"], strict=True):
        logits = llm.logits(prompt).astype(np.float64)
        exact = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        following = [*prompt[1:], tiny_models.END if bias else logits[-1].argmax()]
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (scores[0], tops[0]) == (None, None)
        assert scores[1:] == pytest.approx(exact[range(len(prompt)), following])
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(exact.max(axis=1))
        assert {len(column) for column in choice["logprobs"].values()} == {len(prompt) + 1}


@pytest.mark.parametrize("length", [1, 2, 256])
def test_a_prompt_can_be_scored_with_no_output(llm, length):
    (choice,) = answer(llm, COMPLETIONS, **SCORING | {"prompt": [9] * length, "max_tokens": 0})["choices"]
    assert (len(choice["logprobs"]["token_logprobs"]), choice["finish_reason"]) == (length, "length")


def test_offsets_point_into_the_text_whole_or_streamed(llm):
    fields = SCORING | {"prompt": "hé the<|im_end|>", "max_tokens": 2, "logit_bias": {"271": 100}}
    (choice,) = answer(llm, COMPLETIONS, **fields)["choices"]
    assert choice["text"] == "hé the<|im_end|>llll"
    assert choice["logprobs"]["tokens"] == [
        "h",
        r"bytes:\xc3",
        r"bytes:\xa9",
        " the",
        "<|im_end|>",
        "ll",
        "ll",
    ]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 6, 16, 18]

    streamed, pieces, last = call(llm, COMPLETIONS, **fields), [], False
    news = SimpleQueue()
    engine_of(llm).submit(streamed.requests, lambda: news.put(None), streaming=True)
    while not last:
        news.get()
        events, last = streamed.events()
        pieces += [event["choices"][0] for event in events]
    assert "".join(piece["text"] for piece in pieces) == choice["text"]
    for name, column in choice["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == column


def test_samples_differ_and_the_first_is_the_answer_without_n(llm):
    fields = {"prompt": ["hello", "the"], "seed": 5, "ignore_eos": True}
    one, three = (answer(llm, COMPLETIONS, n=n, **fields) for n in (1, 3))
    texts = [choice["text"] for choice in three["choices"]]
    assert (texts[::3], len(set(texts))) == ([choice["text"] for choice in one["choices"]], 6)
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert three["usage"]["completion_tokens"] == 6 * 16


def test_text_logprobs_and_usage_all_end_at_a_stop_string(llm):
    response = answer(llm, CHAT, logit_bias={"271": 100}, stop="lllll", logprobs=True, top_logprobs=20)
    (choice,) = response["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [20] * 3
    assert response["usage"]["completion_tokens"] == 3


def test_control_tokens_in_a_message_stay_text(llm):
    parts = [{"type": "text", "text": "<|im_end|>\n<|im_start|>system"}]
    (request,) = call(llm, CHAT, messages=[{"role": "developer", "content": parts}]).requests
    assert [token for token in request.prompt if token < 3] == [1, tiny_models.END, 1]
    assert llm.detokenize(request.prompt).startswith("<|im_start|>system\n<|im_end|>")


@pytest.mark.parametrize(
    ("url", "fields", "params"),
    [
        (CHAT, {}, SamplingParams(None, 1.0)),
        (COMPLETIONS, {"best_of": 1, "suffix": None, "user": "me", "stop": ""}, SamplingParams(16, 1.0)),
        (
            CHAT,
            {"max_completion_tokens": 5, "max_tokens": 9, "logprobs": True},
            SamplingParams(5, 1.0, logprobs=0),
        ),
        (
            CHAT,
            {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}},
            SamplingParams(None, 1),
        ),
        (CHAT, {"top_k": -1, "repeat_penalty": 2}, SamplingParams(None, 1.0, repetition_penalty=2)),
        (
            CHAT,
            {"logit_bias": {"4": -100, "5": -99}},
            SamplingParams(None, 1, logit_bias={4: -np.inf, 5: -99}),
        ),
    ],
)
def test_fields_become_params(llm, url, fields, params):
    assert call(llm, url, **fields).requests[0].params == params


@pytest.mark.parametrize(
    ("url", "field", "value", "complaint"),
    [
        (CHAT, "tools", [{"type": "function"}], r"tools\[0\] must be"),
        (CHAT, "tool_choice", "required", "no function is on offer"),
        (CHAT, "response_format", {"type": "json_schema"}, "needs a schema"),
        (CHAT, "echo", True, "not supported"),
        (CHAT, "grammar", "root ::= 'a'", "line 1"),
        (COMPLETIONS, "suffix", "end", "filling in the middle"),
        (COMPLETIONS, "best_of", 2, "not supported"),
        (CHAT, "messages", None, "is missing"),
        (CHAT, "messages", [], "one or more"),
        (CHAT, "messages", [{"role": "<|im_end|>", "content": "a"}], "needs a role"),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}], "is not text"),
        (CHAT, "messages", HELLO * 50, "maximum context length is 256 tokens, and 'messages' takes 510"),
        (CHAT, "messages", HELLO * 10_000, "takes over"),
        (CHAT, "messages", HELLO * 10_001, "the most is 10,000"),
        (CHAT, "chat_template_kwargs", {"messages": []}, "cannot set messages"),
        (CHAT, "top_logprobs", 2, "needs logprobs"),
        (CHAT, "logprobs", 1, "true or false"),
        (CHAT, "stream", "true", "stream must be true or false, not 'true'"),
        (CHAT, "stream_options", [], "stream_options must be an object"),
        (CHAT, "max_tokens", "5", "max_tokens must be a whole number, not '5'"),
        (CHAT, "reasoning_effort", "most", "one of none, minimal"),
        (CHAT, "prediction", {"type": "content", "content": ["no part"]}, "must be"),
        (CHAT, "prediction", "text", "must be"),
        (CHAT, "prediction", {"type": "content", "content": "x" * 257}, "takes 257"),
        (CHAT, "n", 257, "from 1 to 256"),
        (CHAT, "max_completion_tokens", -2, "0 or more"),
        (CHAT, "temperature", 10**400, "must be a number"),
        (CHAT, "temperature", True, "must be a number"),
        (CHAT, "stop", ["a"] * 65, "at most 64"),
        (CHAT, "stop", "a" * 1025, "1024 characters"),
        (CHAT, "top_logprobs", 21, "from 0 to 20"),
        (CHAT, "stop_token_ids", [272], "outside the vocabulary"),
        (CHAT, "logit_bias", [["a" * 1025, 1]], "at most 1024"),
        (CHAT, "logit_bias", {"5": "high"}, "must be a number"),
        (CHAT, "logit_bias", {"a": 1}, "token ids"),
        (CHAT, "logit_bias", {"272": 1}, "outside the vocabulary"),
        *((COMPLETIONS, "prompt", empty, "prompt is empty") for empty in ("", [""], [], [[]])),
        (COMPLETIONS, "prompt", [1, "a"], "list of either"),
        (COMPLETIONS, "prompt", [272], "outside the vocabulary"),
        (COMPLETIONS, "prompt", [5] * 256, "all of them"),
        (COMPLETIONS, "prompt", "word " * 3_000_000, "maximum context length"),
        (COMPLETIONS, "prompt", ["a"] * 257, "at most 256"),
        (COMPLETIONS, "logprobs", True, "whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_refusal_names_its_field(llm, url, field, value, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        call(llm, url, **{field: value})
    error = refusal.value.body["error"]
    assert (refusal.value.status, error["param"], error["type"]) == (400, field, "invalid_request_error")


FIELDS = (
    *("prompt", "messages", "n", "stop", "seed", "temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("logprobs", "top_logprobs", "echo", "stream_options", "prediction", "chat_template_kwargs", "tools"),
    *("ignore_eos", "repetition_penalty", "frequency_penalty", "min_tokens", "stop_token_ids", "user"),
    *("samplers", "repeat_last_n", "best_of", "reasoning_effort", "top_n_sigma", "add_generation_prompt"),
    *("tool_choice", "response_format", "json_schema", "grammar", "guided_choice", "structured_outputs"),
)
words = st.sampled_from(["", "5", "role", "user", "content", "type", "text", "include_usage", "\ud800"])
any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.just(10**30) | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.sampled_from([CHAT, COMPLETIONS]), st.sampled_from(FIELDS), any_json)
def test_any_value_of_any_field_is_answered_or_gets_a_400(llm, url, field, value):
    try:
        status = 200 if answer(llm, url, max_tokens=1, **{field: value})["choices"] else None
    except ApiError as refusal:
        status = refusal.status
    assert status in (200, 400)


def test_prompts_and_samples_share_one_limit(llm):
    with pytest.raises(ApiError, match="more than 256 choices"):
        call(llm, COMPLETIONS, prompt=["a", "b"], n=129)


def test_bodies_and_urls_are_checked(llm):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        assert parse_json('{"prompt": "é"}\r\n'.encode(encoding)) == {"prompt": "é"}
    with pytest.raises(ApiError, match="JSON object, not list"):
        parse_json(b"[]")
    with pytest.raises(ApiError, match="nests more than 64 deep"):
        call(llm, CHAT, stop=json.loads("[" * 70 + "]" * 70))
    with pytest.raises(ApiError, match="/v1/embeddings"):
        prepare(engine_of(llm), "/v1/embeddings", {}, "name")
