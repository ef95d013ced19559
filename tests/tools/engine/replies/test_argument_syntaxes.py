"""The formats whose arguments are not JSON still give valid JSON, and Harmony's channels are taken apart."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_schemas import SCHEMAS, TREE
from reply_templates import CHANNEL, HARMONY, OTHER_SYNTAXES
from scripted_replies import (
    TOOLS,
    USER,
    load,
    outcome,
    play,
    played,
    prompt_text,
    request_for,
    tool,
    write_model,
)

from tritspec import Error, SamplingParams
from tritspec.refimpl.sampling import sample

both_kinds = pytest.mark.parametrize("markers", ["added", "plain"])
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 1},
    "on": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit"},
    "rows": {"type": "array", "items": {"type": "object"}},
}
SCHEMA = {"properties": PROPERTIES, "required": ["text"], "$defs": {"Unit": {"enum": ["cm", "m"]}}}
EDIT = [tool("edit", parameters=SCHEMA, strict=True), tool("edit_all")]
TEXT = "12 \"a\" \\ 'b'\n</parameter> }) é"
ARGUMENTS = {"text": TEXT, "count": 2, "on": True, "note": None, "unit": "m", "rows": [{"k": "v"}]}


def tags(name, *pairs):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{written}</function>\n</tool_call>"


SCRIPTS = {
    "qwen35": tags("edit", *(ARGUMENTS | {"rows": '[{"k": "v"}]'}).items()) + "\n" + tags("edit_all"),
    "lfm2": f"<|tool_call_start|>[edit(text={TEXT!r}, count=2, on=True, note=None, unit='m', "
    'rows=[{"k": "v"}]), edit_all()]<|tool_call_end|>',
    "gemma4": '<|tool_call>call:edit{count:2,note:null,on:true,rows:[{k:<|"|>v<|"|>}],text:<|"|>'
    + TEXT
    + '<|"|>,unit:<|"|>m<|"|>}<tool_call|><|tool_call>call:edit_all{}<tool_call|>',
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = cache(lambda markers: write_model(tmp_path_factory.mktemp(markers), markers))
    return cache(lambda name, markers="added": load(folder(markers), OTHER_SYNTAXES.get(name, name)))


@both_kinds
@pytest.mark.parametrize("name", SCRIPTS)
def test_arguments_become_json_however_they_are_cut(engine, name, markers):
    for seed in range(3):
        _, text, calls, reason = played(engine(name, markers), "So:\n" + SCRIPTS[name], seed=seed, tools=EDIT)
        parsed = [(called, json.loads(arguments)) for called, arguments in calls]
        assert (text, parsed, reason) == ("So:", [("edit", ARGUMENTS), ("edit_all", {})], "tool_calls")
    for right, wrong in ("2", "0"), ("edit_all", "edit"):
        before, _, after = SCRIPTS[name].replace(TEXT, "a").replace(repr(TEXT), "'a'").rpartition(right)
        assert not played(engine(name, markers), before + wrong + after, tools=EDIT)


def test_between_tags_the_schema_tells_a_string_from_a_number(engine):
    script = tags("edit", ("text", "12"), ("count", "12"), ("note", "nullable, and longer than the end tag"))
    [(_, arguments)] = played(engine("qwen35"), script, tools=EDIT)[2]
    assert json.loads(arguments) == {
        "text": "12",
        "count": 12,
        "note": "nullable, and longer than the end tag",
    }


@pytest.mark.parametrize("name", SCRIPTS)
@settings(max_examples=25)
@given(
    st.dictionaries(st.sampled_from(["a", "B", "ab"]), SCHEMAS, max_size=3), st.integers(0, 99), st.booleans()
)
def test_any_finished_call_validates(engine, name, properties, seed, plain):
    schema = {"properties": properties, "required": list(properties)[seed % 2 :], "$defs": {"tree": TREE}}
    model = engine(name, "plain" if plain else "added")
    tools = [tool("f", parameters=schema, strict=True)]
    request = request_for(
        model, SamplingParams(300), tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    random = np.random.default_rng(seed)
    while not request.done:
        logits = random.random(model.files.checkpoint.config.vocabulary, np.float32)
        request.emit(request.choose(logits, sample), logits)
    _, _, [(_, arguments)], reason = outcome(request)
    if reason != "length":
        jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", SCRIPTS)
def test_parameters_that_the_syntax_cannot_list_are_refused_if_strict(engine, name):
    schema = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {}, "b": {}}}
    assert request_for(engine(name), tools=[tool("f", parameters=schema)]).matcher
    with pytest.raises(Error, match=r"\('f'\) at #: .*plain parameters"):
        request_for(engine(name), tools=[tool("f", parameters=schema, strict=True)])


def calls_and_results(*cities):
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    results = [{"role": "tool", "tool_call_id": city, "content": f"cold in {city}"} for city in cities]
    return [*USER, {"role": "assistant", "reasoning_content": "Hmm", "tool_calls": calls}, *results[::-1]]


def test_earlier_calls_are_written_as_python_where_the_template_leaves_them_out(engine):
    text = prompt_text(engine("lfm2"), calls_and_results("Oslo"), tools=TOOLS)
    assert '«<|tool_call_start|>»[weather(city="Oslo")]«<|tool_call_end|>»' in text


def test_gemmas_reasoning_is_a_channel(engine):
    script = "<|channel>thought\nHmm\n<channel|>Yes"
    assert played(engine(CHANNEL), script, thinking=True) == ("Hmm", "Yes", [], "stop")
    assert played(engine(CHANNEL), "Yes", SamplingParams(choices=["Yes"])) == ("", "Yes", [], "stop")


ANALYSIS = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
NOON = '{"hour": 12}'


@both_kinds
@pytest.mark.parametrize(("before", "reasoning"), [(ANALYSIS, "Hmm"), ("", "")])
def test_harmonys_channels_are_reasoning_an_answer_or_a_call(engine, markers, before, reasoning):
    model = engine(HARMONY, markers)
    number = SamplingParams(None, regex=r"\d+")
    for params in None, number:
        for options in {}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}:
            assert played(model, before + FINAL + "12", params, **options) == (reasoning, "12", [], "stop")
        for head in (
            "<|channel|>commentary to=functions.weather_at <|constrain|>json<|message|>",
            " to=functions.weather_at<|channel|>commentary json<|message|>",
        ):
            expected = (reasoning, "", [("weather_at", NOON)], "tool_calls")
            assert played(model, before + head + NOON, params, tools=TOOLS) == expected
    assert not played(model, before + FINAL + "twelve", number)


def test_harmony_can_answer_without_reasoning(engine):
    model = engine(HARMONY)
    assert prompt_text(model, thinking=False).endswith("analysis«<|message|>»«<|end|>»«<|start|>»assistant")
    request = request_for(model, thinking=False)
    assert play(model, request, FINAL + "Yes")
    assert outcome(request) == ("", "Yes", [], "stop")


def test_harmony_gets_each_result_after_its_own_call(engine):
    text = prompt_text(engine(HARMONY), calls_and_results("Oslo", "Rome"), tools=TOOLS)
    places = [text.index(part) for part in ("Hmm", '"Oslo"', "cold in Oslo", '"Rome"', "cold in Rome")]
    assert places == sorted(places)
