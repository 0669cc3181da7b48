"""Runs a model that reasons and calls tools. It is too slow for CI, and needs 8 GB of memory."""

import json

import openai
import pytest

from tests.e2e.harness import KEY, Server, write_model

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets a city's weather.", "parameters": PARAMETERS}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("repository")
    arguments = {"model": "HuggingFaceTB/SmolLM3-3B", "dtype": "bfloat16", "max_model_len": 2048}
    write_model(tmp_path / "m", arguments | {"max_num_seqs": 1}, "transformers")
    with Server("--model-repository", tmp_path, "--engine-timeout", 900) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, timeout=1800)


def test_a_thinking_budget_ends_its_reasoning_and_it_answers(client):
    reply = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "What is 12 times 12?"}],
        temperature=0,
        max_tokens=40,
        extra_body={"thinking_token_budget": 12, "guided_json": {"type": "integer"}},
    )
    print(reply.choices[0].message)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 12
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("144", "stop")


def test_it_reasons_and_then_calls_a_tool(client):
        with client.chat.completions.stream(
            model="m",
            messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
            tools=[{"type": "function", "function": WEATHER}],
            reasoning_effort="low",
            temperature=0,
            max_tokens=600,
        ) as stream:
            choice = stream.get_final_completion().choices[0]
    print(choice.message)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert "Oslo" in choice.message.reasoning_content
    assert "think>" not in choice.message.reasoning_content + (choice.message.content or "")
