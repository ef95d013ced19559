"""The Responses API, through OpenAI's SDK."""

import json
from itertools import groupby

import openai
import pytest
from scripted_server import CITY, CONTEXT, FULL_REPLY, LIMA, OSLO, Place, events_of, written_calls

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, clients, script):
    def ask(input="Hello", **fields):
        if request.param == "whole":
            return clients.openai.responses.create(model="any", input=input, extra_body=fields)
        with clients.openai.responses.stream(model="any", input=input, extra_body=fields) as stream:
            return list(stream)[-1].response

    return ask


def message(role, *texts):
    return {
        "type": "message",
        "role": role,
        "content": [{"type": "input_text", "text": text} for text in texts],
    }


def test_the_output_has_an_item_for_each_part_and_goes_back_as_one_turn(ask, script):
    script.say(FULL_REPLY, "Cold, and warm.")
    response = ask(tools=[WEATHER], instructions="Be brief.")
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text.strip()) == ("Two cities.", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("weather", OSLO),
        ("weather", LIMA),
    ]
    assert (response.status, len({item.id for item in response.output})) == ("completed", 4)
    assert response.usage.input_tokens == len(script.requests[0].prompt)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nHello" in script.prompt

    parts = [{"type": "input_text", "text": "19"}, {"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ["-3", parts], strict=True)
    ]
    last = ask([{"role": "user", "content": "Hello"}, *response.output, *results], tools=[WEATHER])
    assert last.output_text == "Cold, and warm."
    assert "assistant\n<think>Two cities.</think>Let me look." in script.prompt
    assert f"{written_calls(OSLO)}{written_calls(LIMA)}<|im_end|><|im_start|>tool\n-3" in script.prompt
    assert "tool\n19\n[Content that is not text" in script.prompt


def test_events_come_in_order_and_add_up_to_the_response(clients, script):
    script.say(FULL_REPLY)
    body = {"input": "Hello", "tools": [WEATHER], "stream": True}
    events = events_of(clients.http.post("/v1/responses", json=body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(stream, has_part=True):
        middle = [f"{stream}.delta", f"{stream}.done"]
        middle = ["content_part.added", *middle, "content_part.done"] if has_part else middle
        return ["output_item.added", *middle, "output_item.done"]

    items = item("reasoning_text") + item("output_text") + 2 * item("function_call_arguments", False)
    kinds = [kind for kind, _ in groupby(event["type"].removeprefix("response.") for event in events)]
    assert kinds == ["created", "in_progress", *items, "completed"]
    for index, final in enumerate(events[-1]["response"]["output"]):
        added, *others, done = (event for event in events if event.get("output_index") == index)
        text = final["arguments"] if "arguments" in final else final["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in others) == text
        assert {added["item"]["id"], *(event["item_id"] for event in others)} == {final["id"]}
        assert (done["item"], added["item"].get("arguments") or added["item"].get("content") or None) == (
            final,
            None,
        )


def test_a_response_that_is_cut_short_is_incomplete(ask, script):
    script.say(written_calls({"city": "O" * 100}))
    response = ask(tools=[WEATHER], max_output_tokens=60)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


def test_the_sdk_parses_a_format(clients, script):
    script.say(json.dumps(OSLO))
    assert clients.openai.responses.parse(
        model="any", input="Hello", text_format=Place
    ).output_parsed == Place(**OSLO)
    assert script.requests[0].params.json_schema["required"] == ["city"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "rain"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "rain"}]},
    ],
    ids=lambda choice: choice["type"],
)
def test_a_choice_forces_a_call(ask, choice):
    rain = {"type": "function", "name": "rain"}
    response = ask(
        tools=[WEATHER, rain], tool_choice=choice, parallel_tool_calls=False, reasoning={"effort": "none"}
    )
    assert [(item.name, json.loads(item.arguments)) for item in response.output] == [("rain", {})]


def test_a_request_in_the_shape_of_codexs_is_answered_with_its_messages_in_place(clients, script):
    others = [
        {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get_goal"}]},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark"}},
        {"type": "web_search", "external_web_access": False},
    ]
    body = {
        "input": [
            message("developer", "A"),
            message("developer", "B", "C"),
            message("user", "D"),
            message("developer", "E"),
        ],
        "tools": [WEATHER, *others],
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "1"},
        "truncation": "disabled",
    }
    assert events_of(clients.http.post("/v1/responses", json=body))[-1]["type"] == "response.completed"
    assert script.prompt.split("<|im_start|>")[1:4] == [
        "system\nA\nB\nC<|im_end|>",
        "user\nD<|im_end|>",
        "system\nE<|im_end|>",
    ]
    assert "goal" not in script.prompt


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "a"}}, "conversation", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"input": None}, "input", "missing"),
        ({"input": []}, "input", "one or more"),
        ({"input": "x" * CONTEXT}, "input", "maximum context length"),
        ({"input": [message("user", "a")] * 10_001}, "input", "the most is 10,000"),
        (
            {"input": [message("user", "a"), {"type": "item_reference", "id": "a"}]},
            "input",
            r"input\[1\] refers",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input",
            r"content\[0\] is not text",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "needs a call_id"),
        ({"max_output_tokens": -2}, "max_output_tokens", "0 or more"),
        ({"reasoning": {"effort": "most"}}, "reasoning.effort", "one of none"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format", "not"),
        ({"tools": [WEATHER, {"type": "function"}]}, "tools", r"tools\[1\]"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "web_search",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field(clients, script, fields, param, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint) as refusal:
        clients.openai.responses.create(model="any", input="Hello", stream=True, extra_body=fields)
    assert refusal.value.param == param


def test_a_failure_in_a_stream_is_an_error_and_then_a_failed_response(clients, served):
    bans = {"logit_bias": dict.fromkeys(range(served[0].files.tokenizer.size), -100)}
    with pytest.raises(openai.APIError, match="bans every token"):
        list(clients.openai.responses.create(model="any", input="Hello", stream=True, extra_body=bans))
    *_, error, failed = events_of(
        clients.http.post("/v1/responses", json={"input": "a", "stream": True} | bans)
    )
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")
    assert failed["response"]["error"]["message"] == error["message"]
