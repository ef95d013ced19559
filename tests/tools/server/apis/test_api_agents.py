"""Whole round trips of a tool, by the SDKs and by pydantic-ai, over each chat API."""

import pytest
from round_trips import APIS, RESULT, TRIPS, agent_trip
from scripted_server import Clients, written_calls
from server_process import serving

pytestmark = pytest.mark.slow

STREAMS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@STREAMS
@pytest.mark.parametrize("api", APIS)
def test_pydantic_ai_calls_a_tool_and_gets_a_typed_result(clients, script, api, stream):
    script.say(
        written_calls({"city": "Oslo"}, name="get_weather"),
        written_calls({"celsius": 17}, name="final_result"),
    )
    trip = agent_trip(clients, api, stream, forced=True)
    assert (trip.cities, trip.answer.celsius) == (["Oslo"], 17)
    assert f"tool\n{RESULT}" in script.prompt


@STREAMS
@pytest.mark.parametrize("api", APIS)
def test_pydantic_ai_sends_reasoning_back_as_reasoning(clients, script, api, stream):
    script.say(
        "<think>Look it up.</think>\n\n" + written_calls({"city": "Oslo"}, name="get_weather"), "Mild."
    )
    settings = {"anthropic_thinking": {"type": "adaptive"}}
    assert agent_trip(clients, api, stream, forced=False, **settings).answer == "Mild."
    assert "assistant\n<think>Look it up.</think><tool_call>" in script.prompt


@pytest.fixture(scope="module")
def smol_clients(smol):
    with serving(smol, "--temp", "0", "-c", "2048", threads=2) as server:
        yield Clients(server.url)


@pytest.mark.slow
@STREAMS
@pytest.mark.parametrize("api", APIS)
def test_a_real_model_makes_a_forced_call_and_answers_after_its_result(smol_clients, api, stream):
    """So small a model may say anything. trials/tool_round_trips.py has a larger one use the result."""
    trip = TRIPS[api](smol_clients, stream, forced=True)
    assert trip.cities == ["Oslo"]
    assert trip.answer.strip()
