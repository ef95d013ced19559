"""One round trip of a tool, as a user of each SDK and of pydantic-ai would write it."""

import asyncio
import json
from typing import Any, NamedTuple

import anthropic
import openai
import pydantic
from scripted_server import CITY

APIS = ("chat", "responses", "messages")
QUESTION = "What is the weather in Oslo?"
RESULT = "It is 17 degrees Celsius and sunny."
ABOUT = {"name": "get_weather", "description": "Get the current weather in a city."}
MAX_TOKENS = 80


class Trip(NamedTuple):
    cities: list[str]  # that the tool was called with
    answer: Any


class Weather(pydantic.BaseModel):
    celsius: int


def chat_trip(clients, stream, forced):
    completions = clients.openai.chat.completions
    schema = CITY | {"additionalProperties": False}
    tool = {"type": "function", "function": ABOUT | {"parameters": schema, "strict": True}}
    messages = [{"role": "user", "content": QUESTION}]

    def ask(choice):
        body = {"model": "any", "messages": messages, "tools": [tool], "max_tokens": MAX_TOKENS}
        if not stream:
            return completions.create(**body, tool_choice=choice).choices[0].message
        with completions.stream(**body, tool_choice=choice) as events:
            return events.get_final_completion().choices[0].message

    message = ask({"type": "function", "function": {"name": ABOUT["name"]}} if forced else "auto")
    calls = message.tool_calls or []
    messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls)]
    answer = ask("none" if forced else "auto").content
    return Trip([json.loads(call.function.arguments)["city"] for call in calls], answer)


def responses_trip(clients, stream, forced):
    responses = clients.openai.responses
    tool = {"type": "function", **ABOUT, "parameters": CITY}
    items = [{"role": "user", "content": QUESTION}]

    def ask(choice):
        body = {"model": "any", "input": items, "tools": [tool], "max_output_tokens": MAX_TOKENS}
        if not stream:
            return responses.create(**body, tool_choice=choice)
        with responses.stream(**body, tool_choice=choice) as events:
            return list(events)[-1].response

    output = ask({"type": "function", "name": ABOUT["name"]} if forced else "auto").output
    calls = [item for item in output if item.type == "function_call"]
    items += output
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    answer = ask("none" if forced else "auto").output_text
    return Trip([json.loads(call.arguments)["city"] for call in calls], answer)


def messages_trip(clients, stream, forced):
    api = clients.anthropic.messages
    messages = [{"role": "user", "content": QUESTION}]

    def ask(choice):
        body = {"model": "any", "messages": messages, "max_tokens": MAX_TOKENS, "tool_choice": choice}
        body["tools"] = [ABOUT | {"input_schema": CITY}]
        if not stream:
            return api.create(**body).content
        with api.stream(**body) as events:
            return events.get_final_message().content

    content = ask({"type": "tool", "name": ABOUT["name"]} if forced else {"type": "auto"})
    calls = [block for block in content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    answer = ask({"type": "none" if forced else "auto"})
    return Trip(
        [call.input["city"] for call in calls], "".join(getattr(block, "text", "") for block in answer)
    )


TRIPS = {"chat": chat_trip, "responses": responses_trip, "messages": messages_trip}


def agent_trip(clients, api, stream, forced, **settings):
    """Run an agent. One that is `forced` has a typed output, for which it requires a call in every turn."""
    from pydantic_ai import Agent, UsageLimits

    agent = Agent(_agent_model(clients, api), output_type=Weather if forced else str)
    cities = []

    @agent.tool_plain(description=ABOUT["description"])
    def get_weather(city: str) -> str:
        cities.append(city)
        return RESULT

    async def drain(context, events):
        async for _ in events:
            pass

    options = {
        "usage_limits": UsageLimits(request_limit=4),
        "model_settings": {"max_tokens": MAX_TOKENS} | settings,
    }
    result = asyncio.run(agent.run(QUESTION, event_stream_handler=drain if stream else None, **options))
    return Trip(cities, result.output)


def _agent_model(clients, api):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        return AnthropicModel(
            "any", provider=AnthropicProvider(anthropic_client=clients.of(anthropic.AsyncAnthropic))
        )
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind("any", provider=OpenAIProvider(openai_client=clients.of(openai.AsyncOpenAI)))
