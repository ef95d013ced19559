"""Each server's spelling of a constraint, and the defaults that flags give."""

import json

import chat_models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tritspec import LLM, SamplingParams
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.engine.results import Chunk, ToolCallDelta
from tritspec.tools.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError, prepare
from tritspec.tools.wire.output.runs import Kind, runs_of

HELLO = [{"role": "user", "content": "hello"}]
BASE = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "hello"},
    RESPONSES: {"input": "hello"},
    MESSAGES: {"messages": HELLO, "max_tokens": 50},
}
# Dropping its nulls, or sorting its properties, would change the only answer that fits it.
SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": None}, "a": {"enum": [None]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
ANSWER = '{"z":null,"a":null}'
GRAMMAR = 'root ::= "yes"'


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    template = "{{ messages[0].content }} {{ enable_thinking }}"
    return engine_of(
        LLM(chat_models.write_model(tmp_path_factory.mktemp("model"), template=template), threads=1)
    )


def request(engine, url=CHAT, defaults=None, default_thinking=None, **fields):
    return prepare(engine, url, BASE[url] | fields, "name", defaults, thinking=default_thinking).requests[0]


def answer(engine, url=CHAT, defaults=None, **fields):
    made = request(engine, url, defaults, **{"max_tokens": 200, "temperature": 0} | fields)
    engine.complete([made])
    return "".join(made.completion.text.split())


@pytest.mark.parametrize(
    ("url", "fields", "text"),
    [
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": None}}},
            ANSWER,
        ),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, ANSWER),
        (CHAT, {"json_schema": SCHEMA, "grammar": "", "response_format": {"type": "text"}}, ANSWER),
        (COMPLETIONS, {"guided_json": SCHEMA}, ANSWER),
        (COMPLETIONS, {"guided_json": json.dumps(SCHEMA)}, ANSWER),
        (
            COMPLETIONS,
            {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_fallback": True}},
            ANSWER,
        ),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}, ANSWER),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, ANSWER),
        (COMPLETIONS, {"grammar": GRAMMAR}, "yes"),
        (CHAT, {"guided_grammar": GRAMMAR}, "yes"),
        (CHAT, {"guided_regex": "y{3}"}, "yyy"),
        (CHAT, {"guided_choice": ["yes"]}, "yes"),
        (CHAT, {"structured_outputs": {"grammar": GRAMMAR}}, "yes"),
        (CHAT, {"structured_outputs": {"regex": "y{3}"}}, "yyy"),
        (CHAT, {"structured_outputs": {"choice": ["yes"], "json_object": False}}, "yes"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_spelling_constrains_the_answer_in_place_of_the_default(engine, url, fields, text):
    assert answer(engine, url, SamplingParams(choices=["no"]), **fields) == text


def test_a_default_constraint_holds_unless_plain_text_is_asked_for(engine):
    defaults = SamplingParams(choices=["no"])
    assert answer(engine, defaults=defaults, grammar="", guided_choice=[], response_format={}) == "no"
    assert request(engine, defaults=defaults, response_format={"type": "text"}).params.constraint is None
    for fields in {"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}:
        assert request(engine, defaults=defaults, **fields).params.json_schema == {"type": "object"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"grammar": GRAMMAR, "response_format": {"type": "json_object"}}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": 5}}, "response_format"),
        ({"response_format": {"type": "json_schema", "schema": {"$ref": "other.json"}}}, "response_format"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"structured_outputs": {"choice": "yes"}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"grammar": GRAMMAR, "grammar_lazy": True}, "grammar_lazy"),
        ({"guided_json": {}, "guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_under_the_name_that_it_was_sent_by(engine, fields, param):
    with pytest.raises(ApiError) as refusal:
        request(engine, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    ("url", "on", "off"),
    [
        (CHAT, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"thinking": False}}),
        (RESPONSES, {"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, {"thinking": {"type": "disabled"}}),
    ],
    ids=["chat", "responses", "messages"],
)
def test_a_request_switches_thinking_over_the_default(engine, url, on, off):
    for default in True, False:
        for fields, expected in ({}, default), (on, True), (off, False):
            prompt = request(engine, url, default_thinking=default, **fields).prompt
            assert engine.files.tokenizer.decode(prompt) == f"hello {expected}"


def test_a_chunk_of_several_kinds_is_sorted_into_runs():
    calls = [ToolCallDelta(0, "a", "f", "{}"), ToolCallDelta(1, "b", "f", "{")]
    chunks = [
        Chunk("", [1], reasoning="r"),
        Chunk("t", [2], reasoning="s", tool_calls=calls),
        Chunk("", [3], tool_calls=[ToolCallDelta(1, None, None, "}")]),
    ]
    runs = list(runs_of(chunks))
    expected = [(Kind.REASONING, "rs"), (Kind.TEXT, "t"), (Kind.CALL, "{}"), (Kind.CALL, "{}")]
    assert [(run.kind, run.text) for run in runs] == expected
    assert [token for run in runs for chunk in run.chunks for token in chunk.tokens] == [1, 2, 3]


TEXT = {"type": "text", "text": "a"}
FORMAT = {"format": {"type": "json_schema", "schema": {"type": "null"}}}
FULL_BODIES = {
    RESPONSES: {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "content": [TEXT], "summary": []},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": FORMAT,
    },
    MESSAGES: {
        "max_tokens": 1,
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "output_config": FORMAT,
    },
}


def with_one_value_replaced(value):
    wrong = st.sampled_from([None, True, 5, 0.5, "", "\ud800", [], [[]], {}, {"type": []}])
    if not isinstance(value, dict | list) or not value:
        return wrong

    def inside(key):
        def put(new):
            copy = value.copy()
            copy[key] = new
            return copy

        return with_one_value_replaced(value[key]).map(put)

    keys = list(value) if isinstance(value, dict) else range(len(value))
    return st.sampled_from([*keys] * 3 + [None]).flatmap(lambda key: wrong if key is None else inside(key))


@pytest.fixture(scope="module")
def chat_engine(tmp_path_factory):
    return engine_of(LLM(chat_models.write_model(tmp_path_factory.mktemp("chat")), threads=1))


@pytest.mark.parametrize("url", FULL_BODIES)
@settings(max_examples=100)
@given(data=st.data())
def test_any_value_anywhere_in_an_agents_request_is_taken_or_gets_a_400(chat_engine, url, data):
    body = data.draw(with_one_value_replaced(FULL_BODIES[url]))
    try:
        status = 200 if prepare(chat_engine, url, body, "name").requests else None
    except ApiError as refusal:
        status = refusal.status
    assert status in (200, 400)
