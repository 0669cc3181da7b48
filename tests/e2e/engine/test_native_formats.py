"""Runs a model that was trained to call tools, in its own format and with no flag."""

import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from transformers import AutoTokenizer

from tests.e2e.engine.conftest import VLLM_ENVIRONMENT
from tests.e2e.harness import KEY, Server

GRANITE = "ibm-granite/granite-4.0-350m"
DEGREES = {"Oslo": 3, "Lima": 24, "Cairo": 35}


@pytest.fixture(scope="module")
def granite(package, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    package(repository / "granite", GRANITE, max_num_seqs=2, max_model_len=1024)
    with Server("--model-repository", repository, env=VLLM_ENVIRONMENT) as server:
        yield server


def test_its_format_is_announced(granite):
    assert "granite: native tool calls, '<tool_call>" in granite.output
    calls = granite.http.get("/v1/models/granite").json()["formats"]["tool_calls"]
    assert (calls["format"], calls["found_in"]) == ("native", "rendered turns")


def test_its_prompt_has_the_tokens_that_transformers_gives(granite):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": "Is it cold in Tromsø?"}]
    body = {"model": "granite", "messages": messages, "tools": tools}
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert granite.http.post("/tokenize", json=body).json()["tokens"] == expected["input_ids"]


async def test_pydantic_ai_completes_three_turns_that_each_need_a_tool(granite):
    asked = []

    def get_temperature(city: str) -> str:
        """Returns the current temperature in a city."""
        asked.append(city)
        return f"{DEGREES[city]} degrees"

    client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key=KEY, max_retries=0)
    agent = pydantic_ai.Agent(
        OpenAIChatModel("granite", provider=OpenAIProvider(openai_client=client)),
        model_settings={"temperature": 0, "max_tokens": 60},
        tools=[get_temperature],
    )
    history = []
    for city, degrees in DEGREES.items():
        result = await agent.run(f"What is the temperature in {city}?", message_history=history)
        assert str(degrees) in result.output
        history = result.all_messages()
    assert asked == list(DEGREES)


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk_completes_a_tool_loop(granite, stream):
    asked = []

    @anthropic.beta_tool
    def get_temperature(city: str) -> str:
        """Returns the current temperature in a city."""
        asked.append(city)
        return f"{DEGREES[city]} degrees"

    client = anthropic.Anthropic(base_url=granite.url, api_key=KEY, max_retries=0)
    runner = client.beta.messages.tool_runner(
        model="granite",
        max_tokens=60,
        messages=[{"role": "user", "content": "What is the temperature in Lima?"}],
        tools=[get_temperature],
        max_iterations=2,
        stream=stream,
        extra_body={"temperature": 0},
    )
    reply = runner.until_done()
    assert (asked, reply.stop_reason) == (["Lima"], "end_turn")
    assert "24" in reply.content[0].text
