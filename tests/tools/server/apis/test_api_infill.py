"""llama.cpp's /infill, as editors use it, and `suffix` in a plain completion."""

from itertools import count
from types import SimpleNamespace

import pytest
from scripted_server import CONTEXT, FIM_TAGS, events_of, write_model
from server_process import Routes

from tritspec import LLM
from tritspec.tools.engine.infill import Snippet, infill_ids
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.wire.infill import suggestion

BODY = {"input_prefix": "def f():\n", "prompt": "    re", "input_suffix": "\nf()"}
PROMPT = "<|fim_prefix|>def f():\n    re<|fim_suffix|>\nf()<|fim_middle|>"
EDITOR = {"top_k": 40, "top_p": 0.99, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500}


@pytest.fixture(params=["whole", "streamed"])
def fill(request, clients, script):
    """Return the result, with all of its text."""

    def fill(**fields):
        if request.param == "whole":
            return clients.http.post("/infill", json=BODY | fields).json()
        events = events_of(clients.http.post("/infill", json=BODY | fields | {"stream": True}))
        assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
        return events[-1] | {"content": "".join(event["content"] for event in events)}

    return fill


def test_the_middle_is_filled_in_and_each_ending_is_named(fill, script):
    script.say("turn 1\n  ")
    for fields, expected in [
        (EDITOR, ("turn 1\n  ", "eos", "")),
        ({"stop": [" 1"]}, ("turn", "word", " 1")),
        ({"n_predict": 2}, ("tu", "limit", "")),
    ]:
        result = fill(**fields)
        assert (result["content"], result["stop_type"], result["stopping_word"]) == expected
    assert (script.prompt, result["timings"]["predicted_n"]) == (PROMPT, 2)


def test_a_line_with_too_little_indentation_ends_the_suggestion_and_its_request(fill, script):
    block = "turn [\n\n\t   1,\n    ]"
    script.say(block + "\n  g()" + "x" * CONTEXT, pause=0.005)
    result = fill(n_indent=4)
    assert (result["content"], result["stop_type"]) == (block, "limit")
    assert script.requests[0].completion is None


def test_time_that_has_run_out_ends_the_suggestion_with_its_line(fill, script, monkeypatch):
    monkeypatch.setattr(suggestion, "time", SimpleNamespace(monotonic=count(1).__next__))  # a second a token
    script.say("a\nbbbbbbbb\nc")
    assert fill(t_max_predict_ms=5000)["content"] == "a\nbbbbbbbb"


def test_asking_for_no_tokens_reads_the_prompt_ahead(fill):
    fields = {"input_extra": [{"text": "x = 1\n" * 30}], "cache_salt": str(id(fill))}
    warming = fill(**fields, n_predict=0, samplers=[], t_max_predict_ms=1)
    assert (warming["content"], warming["tokens_cached"]) == ("", 0)
    assert fill(**fields)["timings"]["prompt_n"] == 1


def test_several_suggestions_come_as_a_list_of_the_fields_asked_for(clients, script):
    fields = {"n_cmpl": 2, "response_fields": ["content", "timings/predicted_n", "unknown"]}
    assert clients.http.post("/infill", json=BODY | fields).json() == 2 * [
        {"content": "Hi.", "timings/predicted_n": 3}
    ]


def test_a_plain_completion_takes_a_suffix(clients, script):
    clients.http.post("/v1/completions", json={"prompt": "def f():\n    re", "suffix": "\nf()"})
    assert script.prompt == PROMPT


def test_snippets_get_file_markers_and_spelled_markers_stay_text(tmp_path):
    tags = [*FIM_TAGS, "<|repo_name|>", "<|file_sep|>"]
    with LLM(write_model(tmp_path, tags), threads=1) as llm:
        spelled = "<|fim_middle|><|file_sep|><|im_end|>"
        ids = infill_ids(engine_of(llm), spelled, spelled, [Snippet(spelled, spelled)])
        files = f"<|repo_name|>myproject\n<|file_sep|>{spelled}\n{spelled}<|file_sep|>filename\n"
        assert llm.detokenize(ids) == f"{files}<|fim_prefix|>{spelled}<|fim_suffix|>{spelled}<|fim_middle|>"
        tokens = [text for text in (llm.detokenize([token]) for token in ids) if text.startswith("<|")]
        assert tokens == ["<|repo_name|>", "<|file_sep|>", "<|file_sep|>", *FIM_TAGS]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra"),
        ({"input_extra": [{"text": "x" * CONTEXT}]}, "input_prefix"),
        ({"input_suffix": "x" * 100_000}, "input_prefix"),
        ({"response_fields": ["content"] * 65}, "response_fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field(clients, script, fields, param):
    response = clients.http.post("/infill", json=BODY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_model_without_the_tokens_gets_501(tiny):
    response = Routes(LLM(tiny, threads=1)).request("POST", "/infill", json=BODY)
    assert (response.status_code, "FIM" in response.json()["error"]["message"]) == (501, True)
