"""Anthropic's Messages API, through its SDK."""

import json
from itertools import groupby

import anthropic
import pytest
from scripted_server import CITY, CONTEXT, FULL_REPLY, LIMA, OSLO, Place, events_of, written_calls
from server_process import KEY

HELLO = [{"role": "user", "content": "Hello"}]
BODY = {"model": "any", "max_tokens": 500, "messages": HELLO}
WEATHER = {"name": "weather", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, clients, script):
    def ask(**fields):
        if request.param == "whole":
            return clients.anthropic.messages.create(**BODY | fields)
        with clients.anthropic.messages.stream(**BODY | fields) as stream:
            return stream.get_final_message()

    return ask


def text_block(text, **fields):
    return {"type": "text", "text": text, **fields}


def test_a_message_has_a_block_for_each_part_and_goes_back_as_one_turn(ask, script):
    script.say(FULL_REPLY, "Cold, and unknown.")
    message = ask(tools=[WEATHER], thinking=THINKING, system="Be brief.")
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text.strip()) == ("Two cities.", "Let me look.")
    assert [(call.name, call.input) for call in calls] == [("weather", OSLO), ("weather", LIMA)]
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(script.requests[0].prompt)
    assert (message.stop_reason, usage.output_tokens) == (
        "tool_use",
        script.requests[0].stats.generated_tokens,
    )

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [text_block("-3"), {"type": "image"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No data", "is_error": True},
        text_block("Go on."),
    ]
    history = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    last = ask(tools=[WEATHER], messages=[*HELLO, *history])
    assert ([block.text for block in last.content], last.stop_reason) == (["Cold, and unknown."], "end_turn")
    assistant, *others = script.prompt.replace("<|im_end|>", "").split("<|im_start|>")[2:-1]
    assert assistant.startswith("assistant\n<think>Two cities.</think>Let me look.")
    assert assistant.endswith(written_calls(OSLO) + written_calls(LIMA))
    assert others == [
        "tool\n-3\n[Content that is not text was left out here.]",
        "tool\nThe tool failed:\nNo data",
        "user\nGo on.",
    ]


def test_events_come_in_order(clients, script):
    script.say(FULL_REPLY)
    body = BODY | {"tools": [WEATHER], "thinking": THINKING, "stream": True}
    events = events_of(clients.http.post("/v1/messages", json=body))
    steps = [step for step, _ in groupby((event["type"], event.get("index")) for event in events)]
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_there_is_no_thinking_unless_it_is_asked_for(ask, script):
    for fields, is_off in (
        ({}, True),
        ({"thinking": {"type": "disabled"}}, True),
        ({"thinking": {"type": "adaptive"}}, False),
    ):
        ask(**fields)
        assert script.prompt.endswith("<think></think>") is is_off


def test_each_way_to_end_has_its_reason(ask, script):
    script.say("One, two, three.", "", written_calls({"city": "O" * 100}))
    stopped = ask(stop_sequences=["four", ", t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One",
        "stop_sequence",
        ", t",
    )
    empty = ask()
    assert (empty.content[0].text, empty.stop_reason) == ("", "end_turn")
    cut = ask(tools=[WEATHER], max_tokens=60)
    assert (cut.content[0].name, cut.content[0].input, cut.stop_reason) == ("weather", {}, "max_tokens")


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "rain"}, {"type": "any", "disable_parallel_tool_use": True}], ids=str
)
def test_a_choice_forces_a_call(ask, choice):
    rain = {"name": "rain", "input_schema": {"type": "object", "additionalProperties": False}}
    message = ask(tools=[rain, {"type": "web_search_20250305", "name": "web_search"}], tool_choice=choice)
    assert [(block.name, block.input) for block in message.content] == [("rain", {})]


def test_the_sdk_parses_a_format_and_a_last_assistant_message_is_continued(clients, script):
    script.say(json.dumps(OSLO))
    assert clients.anthropic.messages.parse(**BODY, output_format=Place).parsed_output == Place(**OSLO)
    assert script.requests[0].params.json_schema["required"] == ["city"]
    clients.anthropic.messages.create(
        **BODY | {"messages": [*HELLO, {"role": "assistant", "content": "Well"}]}
    )
    assert script.prompt.endswith("assistant\nWell")


def test_nulls_and_numbers_stay_as_they_were_written(clients, script):
    properties = {"z": {"const": None}, "a": {"type": "number", "default": 1.0}}
    tool = {"name": "weather", "input_schema": {"type": "object", "properties": properties}}
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {"z": None, "a": 2.0}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    messages = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    script.say(written_calls({"a": 7}).replace("7", "1e999"))
    answer = clients.http.post("/v1/messages", json=BODY | {"tools": [tool], "messages": messages})
    assert '"input":{"a": 1e999}' in answer.text  # as a float it would be Infinity, which is not JSON
    assert json.dumps(properties) in script.prompt
    assert written_calls(call["input"]) in script.prompt


def test_requests_in_the_shape_of_claude_codes_share_their_prefix(clients, script):
    def usage(billing, user="a", key=KEY):
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "system": [
                text_block(f"x-anthropic-billing-header: cch={billing};"),
                text_block("Rules. " * 30, **cached),
            ],
            "messages": [*HELLO, {"role": "system", "content": [text_block("Today.", **cached)]}],
            "tools": [WEATHER | {"defer_loading": True} | cached],
            "metadata": {"user_id": user},
            "max_tokens": 10**6,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        return clients.http.post("/v1/messages?beta=true", json=body, headers={"x-api-key": key}).json()[
            "usage"
        ]

    assert usage(1)["cache_read_input_tokens"] == 0
    assert usage(2)["input_tokens"] == 1
    assert "Hello<|im_end|><|im_start|>system\nToday." in script.prompt
    assert usage(3, user="b")["cache_read_input_tokens"] == 0
    assert usage(4, key="sk-other")["cache_read_input_tokens"] == 0


def test_tokens_are_counted_even_past_the_context(clients, script):
    def count(content):
        messages = [{"role": "user", "content": content}]
        return clients.anthropic.messages.count_tokens(
            model="any", messages=messages, tools=[WEATHER]
        ).input_tokens

    clients.anthropic.messages.create(**BODY, tools=[WEATHER])
    assert count("Hello") == len(script.requests[0].prompt)
    assert count("Hello" + "x" * 40_000) == count("Hello") + 40_000


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0] needs content, and a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content[0] has the type 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "the assistant's message"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "prompt is too long"),
        ({"system": [5]}, "system[0] must be a text block"),
        ({"thinking": {"type": "on"}}, "thinking.type must be enabled, adaptive or disabled"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "rain"}}, "names 'rain'"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format",
        ),
        ({"mcp_servers": [{"type": "url"}]}, "'mcp_servers' is not supported"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_has_anthropics_shape(clients, script, fields, complaint):
    response = clients.http.post("/v1/messages", json=BODY | {"stream": True} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert complaint in body["error"]["message"]


def test_the_key_may_be_in_either_header(clients, script):
    def post(path, **headers):
        return clients.http.post(path, json=BODY, headers={"x-api-key": "wrong"} | headers)

    for path in "/v1/messages", "/v1/messages/count_tokens":
        assert post(path).json()["error"]["type"] == "authentication_error"
        assert (post(path).json()["type"], post(path, authorization=f"Bearer {KEY}").status_code) == (
            "error",
            200,
        )


def test_a_failure_in_a_stream_is_an_error_event(clients, served):
    bans = {"logit_bias": dict.fromkeys(range(served[0].files.tokenizer.size), -100)}
    with pytest.raises(anthropic.APIStatusError, match="bans every token"):
        list(clients.anthropic.messages.create(**BODY, stream=True, extra_body=bans))
