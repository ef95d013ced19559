"""Every finished answer fits its constraint, with the same tokens however it is drafted or batched."""

import json
import re
import threading
from dataclasses import replace

import jsonschema
import pydantic
import pytest
import tiny_models
from hypothesis import given, settings
from hypothesis import strategies as st
from random_schemas import SCHEMAS
from reply_templates import TOOL_TEMPLATES
from scripted_drafts import Scripted
from scripted_replies import TOOLS, USER, play, write_model

from tritspec import LLM, Error, SamplingParams
from tritspec.tools.engine.constraints import isolation, matcher
from tritspec.tools.engine.llm import engine_of

PROMPT = [20, 21, 22]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "added")


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, draft="none", chat_template=TOOL_TEMPLATES["hermes"])


@pytest.fixture(scope="module")
def drafting(folder):
    llm = LLM(folder, chat_template=TOOL_TEMPLATES["hermes"])
    speculator = engine_of(llm).scheduler.speculator
    speculator.settings = replace(speculator.settings, fixed_size=8)
    return llm


def result(completion):
    return completion.tokens, completion.text, completion.tool_calls, completion.finish_reason


def allows(llm, text, **constraint):
    engine = engine_of(llm)
    request = engine.request(PROMPT, SamplingParams(None, **constraint))
    return play(engine, request, text.replace("<|", "\\<|")) and request.completion.text == text


@settings(max_examples=40)
@given(SCHEMAS, st.integers(0, 99), st.sampled_from([0, 1.5]))
def test_every_finished_answer_validates_and_drafts_change_nothing(
    plain, drafting, schema, seed, temperature
):
    params = SamplingParams(120, temperature, seed=seed, json_schema=schema)
    completion = plain.generate(PROMPT, params)
    if completion.finish_reason == "stop":
        jsonschema.validate(json.loads(completion.text), schema, format_checker=jsonschema.FormatChecker())
    else:
        assert (completion.finish_reason, len(completion.tokens)) == ("length", 120)
    batched = drafting.generate_many([PROMPT, PROMPT[1:]], [params, replace(params, json_schema=None)])
    assert result(batched[0]) == result(completion)


def test_forced_tokens_are_drafts_that_never_fail(plain, drafting):
    params = SamplingParams(json_schema={"const": {"the answer": "is forced all the way"}})
    chunks = list(drafting.stream(PROMPT, params))
    stats = chunks[-1].completion.stats
    assert result(chunks[-1].completion) == result(plain.generate(PROMPT, params))
    assert stats.accepted == stats.drafted == sum(chunk.source == "grammar" for chunk in chunks)
    assert stats.decode_steps <= stats.generated_tokens // 8 + 1


@pytest.mark.parametrize("kind", ["perfect", "wrong", "random"])
def test_no_draft_changes_a_tool_call(plain, drafting, monkeypatch, kind):
    params = SamplingParams(80, 1.0, seed=3)
    expected = plain.chat(USER, params, tools=TOOLS, tool_choice="required")
    speculator = engine_of(drafting).scheduler.speculator
    usual = speculator.drafters
    monkeypatch.setattr(
        speculator, "drafters", lambda s, r: [*usual(s, r), Scripted(r, expected.tokens, kind)]
    )
    assert expected.tool_calls
    assert result(drafting.chat(USER, params, tools=TOOLS, tool_choice="required")) == result(expected)


GBNF = """
# A comment, with start: and "quotes"
root ::= item ("," item){0,2} |
   ""
item ::= [a-z\\u00e9\\]-]+ "s" | "\\x41\\t" [^\\n]? | .{2} "!"
"""
JSON_LIKE = 'root ::= "[" (root ("," root)*)? "]" | [0-9]+'


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"^\d{2}/\w$"}, ["12/é"], ["12/", "١٢/a"]),
        (
            {"choices": ["no", "not", '"\\\n\x7f', "<|im_end|>", ""]},
            ["no", "not", '"\\\n\x7f', "<|im_end|>", ""],
            ["n"],
        ),
        ({"grammar": GBNF}, ["", "cats,é]-s", "A\tx", "\n\n!"], ["cat", "s", "as,as,as,as"]),
        ({"grammar": GBNF.replace("\n", "\r\n")}, ["cats"], ["cat"]),
        ({"grammar": JSON_LIKE}, ["[12,[],[[3]]]"], ["[1", "[,]"]),
        ({"grammar": 'start: "a::=" NUMBER\nNUMBER: /[0-9]+/'}, ["a::=12"], ["a::="]),
        ({"json_schema": True}, ['[1, {"a": null}]'], ["[1,2]", " 1"]),
        ({"json_schema": '{"properties": {"a": {}}, "type": "object"}'}, ['{"a": 1}', "{}"], ['{"b": 1}']),
        ({"json_schema": {"properties": {"a": {}}, "required": ["b"]}}, ['{"b": 1}'], ["{}"]),
        (
            {"json_schema": {"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}},
            ['{"a": 1, "b": 1}'],
            ["{}"],
        ),
        (
            {
                "json_schema": {
                    "$ref": "#/x/a~1b%20c",
                    "x": {"a/b c": {"const": 1}},
                    "$defs": {"z": {"not": {}}},
                }
            },
            ["1"],
            ["2"],
        ),
        (
            {"json_schema": {"$id": "urn:a", "type": "array", "items": {"$ref": "urn:a#"}}},
            ["[[], [[]]]"],
            ["[1]"],
        ),
        ({"json_schema": {"type": "array", "uniqueItems": False, "format": "int32"}}, ["[1, 1]"], ["1"]),
    ],
)
def test_a_constraint_allows_its_language(plain, constraint, good, bad):
    assert [text for text in good + bad if allows(plain, text, **constraint)] == good


def test_a_reference_inside_a_schema_with_an_id_stays_inside_it(plain):
    inner = {"$id": "urn:inner", "$defs": {"x": {"const": 1}}, "items": {"$ref": "#/$defs/x"}}
    schema = {"$defs": {"x": {"const": 2}}, "type": "array", "items": inner}
    assert [allows(plain, text, json_schema=schema) for text in ("[[1]]", "[[2]]")] == [True, False]


def test_a_pydantic_model_is_a_schema(plain):
    class Pet(pydantic.BaseModel):
        tame: bool

    assert Pet.model_validate_json(plain.generate(PROMPT, SamplingParams(json_schema=Pet)).text)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 3}, "xyz", "stop"),
        ({"max_tokens": 2}, "xy", "length"),
        ({"stop": "z"}, "xy", "length"),
        ({"stop_token_ids": [tiny_models.TOKENS.index("y")]}, "x", "length"),
        ({"min_tokens": 9}, "xyz", "stop"),
        ({"ignore_eos": True}, "xyz", "stop"),
        ({"logit_bias": {tiny_models.END: 100}}, "xyz", "stop"),
    ],
)
def test_only_a_whole_answer_says_stop(plain, options, text, reason):
    completion = plain.generate(PROMPT, SamplingParams(regex="xyz", **options))
    assert (completion.text, completion.finish_reason) == (text, reason)


def test_a_request_whose_grammar_meets_a_ban_fails_alone(plain):
    banned = SamplingParams(regex="xyz", logit_bias={tiny_models.TOKENS.index("y"): float("-inf")})
    with pytest.raises(Error, match=r"prompts\[1\]: every token that the grammar allows here is banned"):
        plain.generate_many([PROMPT, PROMPT], [SamplingParams(5), banned])


def under(keyword, value):
    return {"json_schema": {"properties": {"a": {"items": {keyword: value}}}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        *(
            (under(keyword, value), f"json_schema at #/properties/a/items/{re.escape(keyword)}: ")
            for keyword, value in [
                ("uniqueItems", True),
                ("not", {}),
                ("if", {}),
                ("contains", {}),
                ("dependencies", {"a": ["b"]}),
                ("propertyNames", {"maxLength": 1}),
                ("pattern", "(?=a)"),
                ("format", "regex"),
                ("$ref", "https://schemas.invalid/a.json"),
                ("$ref", "#/$defs/missing"),
                ("anyOf", {}),
                ("additionalProperties", 3),
            ]
        ),
        (under("type", "text"), "at #/properties/a/items: Invalid type: text"),
        (under("oneOf", [{"type": "integer"}, {"type": "number"}]), "at #/properties/a/items: oneOf"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "at #/not"),
        ({"json_schema": False}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "no text"),
        ({"json_schema": nested(150)}, "more than 100 deep"),
        ({"json_schema": "{"}, "not valid JSON .*column 2"),
        ({"json_schema": {"const": float("nan")}}, "not valid JSON"),
        ({"json_schema": []}, "must be an object"),
        ({"regex": "a(?=b)"}, "regex cannot be compiled: .*look-ahead"),
        ({"regex": "a\ud800"}, "surrogate"),
        ({"choices": []}, "one or more strings"),
        ({"choices": "ab"}, "one or more strings"),
        ({"grammar": ""}, "grammar cannot be compiled"),
        ({"grammar": "start: missing"}, 'line 1, column 8: unknown name: "missing"'),
        ({"grammar": 'root ::= a\na ::= "x" b'}, "at line 2: the rule b is not defined"),
        ({"grammar": 'a ::= "x"'}, "no rule named root"),
        ({"grammar": 'root ::= ("x"'}, "never closed"),
        ({"grammar": 'root ::= "x")'}, "closes nothing"),
        ({"grammar": "root ::= *"}, "follows nothing"),
        ({"grammar": 'root ::= "\\q"'}, "no character"),
        ({"grammar": 'root ::=\n "x'}, "at line 2: cannot read"),
        ({"regex": "a", "choices": ["a"]}, "give regex or choices"),
        ({"regex": "a" * 3_000_000}, "the most is 2,097,152"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_place_before_any_token(plain, constraint, cause):
    with pytest.raises(Error, match=cause):
        plain.stream(PROMPT, SamplingParams(**constraint))


def test_a_grammar_that_would_overflow_the_stack_is_refused(plain):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(3000)} | {"d3000": {}}
    rules = "start: R0\n" + "".join(f'R{n}: R{n + 1} "a"\n' for n in range(20_000)) + 'R20000: "b"'
    for constraint in {"json_schema": {"$ref": "#/$defs/d0", "$defs": links}}, {"grammar": rules}:
        with pytest.raises(Error, match="nest too deeply"):
            plain.generate(PROMPT, SamplingParams(**constraint))


def test_the_deepest_grammar_that_is_compiled_in_place_fits_a_small_stack(plain):
    names = [a + b for a in "ABCDEFGHIJKLMNOPQRSTUVWXYZ" for b in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"][:330]
    rules = "start:AA\n" + "".join(f"{a}:{b}\n" for a, b in zip(names, [*names[1:], '"x"'], strict=True))
    assert isolation.SMALL - 20 < len(rules) <= isolation.SMALL
    texts = []
    usual = threading.stack_size(2**20)
    try:
        thread = threading.Thread(
            target=lambda: texts.append(plain.generate(PROMPT, SamplingParams(grammar=rules)).text)
        )
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert texts == ["x"]


def test_a_large_schema_is_checked_apart_and_gives_the_same_errors(plain, monkeypatch):
    names = [f"name {n}" for n in range(400)]
    assert json.loads(plain.generate(PROMPT, SamplingParams(json_schema={"enum": names})).text) in names
    with pytest.raises(Error, match="json_schema at #/not"):
        plain.generate(PROMPT, SamplingParams(json_schema={"enum": names, "not": {}}))
    monkeypatch.setattr(isolation, "MAX_SECONDS", 0.001)
    with pytest.raises(Error, match=r"takes over 0\.001 seconds"):
        plain.generate(PROMPT, SamplingParams(json_schema={"enum": names[1:]}))


def test_a_small_schema_has_the_same_limit_on_time(plain, monkeypatch):
    monkeypatch.setattr(isolation, "MAX_SECONDS", -1)
    with pytest.raises(Error, match="takes over -1 seconds: simplify json_schema"):
        plain.generate(PROMPT, SamplingParams(json_schema={"pattern": "never compiled before"}))


def test_a_grammar_whose_masks_are_slow_is_stopped(plain, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_MASK_SECONDS", -1)
    assert plain.generate(PROMPT, SamplingParams(regex="[0-9]{2}")).finish_reason == "stop"  # two pauses
    with pytest.raises(Error, match="seconds for one token"):
        plain.generate(PROMPT, SamplingParams(regex="[0-9]{20}"))


def test_a_grammar_that_breaks_on_the_way_is_an_error_and_not_an_end(plain):
    with pytest.raises(Error, match="the grammar"):
        plain.generate(PROMPT, SamplingParams(grammar='start: /[ab]/ loop\nloop: "c" loop'))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_takes_a_file_or_its_text(run, folder, tmp_path, encoding):
    for flag, text in (
        ("--json-schema", '{\r\n"const": "é"\r\n}'),
        ("--grammar", '# é\r\nroot ::= "\\"é\\""\r\n'),
    ):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        for value in tmp_path / "file", text:
            assert run("generate", "Hi", "-m", folder, flag, value)[:2] == (0, '"é"\n')
    status, _, err = run("generate", "Hi", "-m", folder, "--regex", "a", "--choice", "b")
    assert (status, "drop --regex or --choice" in err) == (1, True)
