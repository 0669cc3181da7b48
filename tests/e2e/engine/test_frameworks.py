"""Checks that unmodified agent frameworks get a typed answer and make a tool round trip.

A model this small knows neither when to call a tool nor when to stop. So the first call is
required, and the tool is then withdrawn.
"""

from typing import Literal

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.e2e.harness import KEY

QUESTION = "What is the weather in Oslo?"


class Forecast(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    sky: Literal["sunny", "cloudy"]


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    agents.set_tracing_disabled(True)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture
def weather():
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is sunny."

    asked = weather.asked = []
    return weather


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_openai_agents(client, weather, api):
    settings = agents.ModelSettings(
        temperature=0, tool_choice="required", parallel_tool_calls=False
    )
    agent = agents.Agent(
        "forecaster",
        model=api("m", client),
        model_settings=settings,
        tools=[agents.function_tool(weather, is_enabled=lambda *_: not weather.asked)],
        output_type=Forecast,
    )
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
    async for _ in result.stream_events():
        pass
    assert (type(result.final_output), weather.asked) == (Forecast, ["Oslo"])


@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatModel])
async def test_pydantic_ai(client, weather, api):
    def settings(context):
        choice = "required" if context.run_step == 1 else "auto"
        return {"temperature": 0, "tool_choice": choice, "parallel_tool_calls": False}

    agent = pydantic_ai.Agent(
        api("m", provider=OpenAIProvider(openai_client=client)),
        model_settings=settings,
        tools=[pydantic_ai.Tool(weather, prepare=lambda _, it: None if weather.asked else it)],
        output_type=pydantic_ai.NativeOutput(Forecast),
    )
    result = await agent.run(QUESTION, usage_limits=pydantic_ai.UsageLimits(request_limit=3))
    assert (type(result.output), weather.asked) == (Forecast, ["Oslo"])


@pytest.mark.parametrize("use_responses_api", [True, False])
def test_langchain(server, weather, use_responses_api):
    model = ChatOpenAI(
        model="m",
        base_url=f"{server.url}/v1",
        api_key=KEY,
        temperature=0,
        use_responses_api=use_responses_api,
    )
    function, messages = tool(weather), [HumanMessage(QUESTION)]
    call = model.bind_tools([function], tool_choice="weather").invoke(messages)
    messages += [call, function.invoke(call.tool_calls[0])]
    answer = model.with_structured_output(Forecast).invoke(messages)
    assert (type(answer), weather.asked) == (Forecast, ["Oslo"])
