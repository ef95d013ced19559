"""Tools, constraints and reasoning in chat completions, through OpenAI's SDK."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from scripted_server import CITY, FULL_REPLY, LIMA, OSLO, Place, written_calls

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, clients, script):
    """Return the one choice, which for a stream the SDK has put together."""

    def ask(messages=HELLO, **fields):
        body = {"model": "any", "messages": messages, "extra_body": fields}
        if request.param == "whole":
            return clients.openai.chat.completions.create(**body).choices[0]
        state = ChatCompletionStreamState()
        for chunk in clients.openai.chat.completions.create(**body, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return ask


def arguments_of(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls or []]


def test_reasoning_text_and_parallel_calls_come_apart_and_go_back(ask, script):
    script.say(FULL_REPLY, "Cold, and warm.")
    choice = ask(tools=[WEATHER])
    message = choice.message
    assert (message.reasoning_content, message.content.strip()) == ("Two cities.", "Let me look.")
    assert (arguments_of(choice), choice.finish_reason) == ([OSLO, LIMA], "tool_calls")
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "-3"} for call in message.tool_calls]
    last = ask([*HELLO, message.model_dump(), *results], tools=[WEATHER])
    assert (last.message.content, last.message.tool_calls, last.finish_reason) == (
        "Cold, and warm.",
        None,
        "stop",
    )
    assert "<think>Two cities.</think>Let me look." in script.prompt
    assert written_calls(OSLO) + written_calls(LIMA) in script.prompt  # and so not escaped twice


def test_each_streamed_piece_has_one_kind_and_only_a_calls_first_has_its_name(clients, script):
    script.say(FULL_REPLY)
    body = {"model": "any", "messages": HELLO, "tools": [WEATHER], "stream_options": {"include_usage": True}}
    *chunks, last = clients.openai.chat.completions.create(
        **body, stream=True, extra_body={"return_sources": True}
    )
    pieces = [chunk.to_dict()["choices"][0] for chunk in chunks]
    for piece in pieces:
        delta = piece["delta"]
        assert sum(bool(delta.get(kind)) for kind in ("reasoning_content", "content", "tool_calls")) <= 1
        for kind, flag in ("reasoning_content", True), ("content", False):
            texts = [entry["text"] for entry in piece["sources"] if entry["reasoning"] is flag]
            assert "".join(texts) == delta.get(kind, "")
    calls = [call for piece in pieces for call in piece["delta"].get("tool_calls", [])]
    for index in 0, 1:
        first, *others = (call for call in calls if call["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "weather")
        assert all(set(call) == {"index", "function"} and len(call["function"]) == 1 for call in others)
    assert 0 < last.usage.completion_tokens_details.reasoning_tokens < last.usage.completion_tokens


def test_a_reply_of_only_a_call_has_null_content(clients, script):
    script.say(written_calls(OSLO))
    answer = clients.openai.chat.completions.create(model="any", messages=HELLO, tools=[WEATHER])
    assert answer.choices[0].message.content is None
    assert "reasoning_content" not in answer.choices[0].message.to_dict()


def test_a_call_that_is_cut_short_says_length(ask, script):
    script.say(written_calls({"city": "O" * 100}))
    choice = ask(tools=[WEATHER], max_tokens=60)
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments.startswith('{"city": "OO')


@pytest.mark.parametrize(
    "fields",
    [{"parallel_tool_calls": False}, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}],
)
def test_one_call_can_be_the_most(ask, script, fields):
    script.say(written_calls(OSLO, LIMA))
    assert arguments_of(ask(tools=[WEATHER], **fields)) == [OSLO]


def test_with_no_tool_allowed_text_that_looks_like_a_call_is_kept(ask, script):
    text = 'Write {"name": "weather", "arguments": {}} to call it.'
    script.say(text)
    choice = ask(tools=[WEATHER], tool_choice="none")
    assert (choice.message.content, arguments_of(choice), choice.finish_reason) == (text, [], "stop")


def test_a_format_leaves_reasoning_free_and_calls_possible(ask, script):
    script.say("<think>Not {JSON.</think>\n\n" + json.dumps(OSLO), written_calls(LIMA))
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    message = ask(tools=[WEATHER], response_format=response_format).message
    assert (message.reasoning_content, json.loads(message.content)) == ("Not {JSON.", OSLO)
    assert arguments_of(ask(tools=[WEATHER], response_format=response_format)) == [LIMA]


def test_the_sdk_parses_answers_and_calls_and_sends_them_back(clients, script):
    script.say(written_calls(OSLO, name="Place"), json.dumps(LIMA))
    body = {"model": "any", "tools": [openai.pydantic_function_tool(Place)], "response_format": Place}
    message = clients.openai.chat.completions.parse(messages=HELLO, **body).choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == Place(**OSLO)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "No."}
    answer = clients.openai.chat.completions.parse(messages=[*HELLO, message, result], **body)
    assert answer.choices[0].message.parsed == Place(**LIMA)


def test_a_keyword_that_cannot_be_enforced_fails_only_a_strict_tool(ask):
    schema = {"type": "object", "properties": {"days": {"type": "array", "uniqueItems": True}}}
    loose = {"type": "function", "function": {"name": "plan", "parameters": schema}}
    assert ask(tools=[WEATHER, loose, {"type": "web_search"}]).message.content == "Hi."
    loose["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"plan.*uniqueItems") as refusal:
        ask(tools=[WEATHER, loose])
    assert refusal.value.param == "tools"


def test_a_bad_grammar_gets_a_400_before_any_stream_starts(ask):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(grammar="root ::= missing")
    assert refusal.value.param == "grammar"


def test_nulls_floats_and_order_survive_in_tools_and_calls(ask, script):
    properties = {"z": {"const": None}, "a": {"type": "number", "default": 1.0}}
    function = {"name": "weather", "parameters": {"type": "object", "properties": properties}}
    arguments = {"z": None, "a": 2.0}
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    ask([*HELLO, *history], tools=[{"type": "function", "function": function}])
    assert json.dumps(properties) in script.prompt
    assert written_calls(arguments) in script.prompt
