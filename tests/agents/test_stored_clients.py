"""Runs the clients that rely on stored responses, on a real model with a real Valkey."""

import json
import subprocess
from pathlib import Path

import agents
import openai
import pytest

from tests.agents.test_valkey import PASSWORD, Valkey
from tests.e2e.harness import KEY, Server, write_model

GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    arguments = {"model": GRANITE, "dtype": "float32", "max_num_seqs": 2, "max_model_len": 1024}
    write_model(folder / "models/granite", arguments, "transformers")
    with Valkey(folder) as valkey:
        variables = {"LLMSERVE_STATE_URL": valkey.url}
        with Server("--model-repository", folder / "models", env=variables) as server:
            yield server
            assert valkey.client.keys("llmserve:*:response:*")
            commands = [" ".join(process.cmdline()) for process in server.descendants()]
            assert not [text for text in (server.output, *commands) if PASSWORD in text]


async def test_openai_agents_continues_by_previous_response_id(granite):
    degrees, asked = {"Oslo": 3, "Lima": 24}, []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Returns the current temperature in a city."""
        asked.append(city)
        return f"{degrees[city]} degrees"

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key=KEY, max_retries=0)
    agent = agents.Agent(
        "weather",
        model=agents.OpenAIResponsesModel("granite", client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=60),
        tools=[get_temperature],
    )
    previous = None
    for city in degrees:
        result = await agents.Runner.run(
            agent,
            f"What is the temperature in {city}?",
            previous_response_id=previous,
            auto_previous_response_id=True,
        )
        assert str(degrees[city]) in result.final_output
        previous = result.last_response_id
    assert asked == list(degrees)
    assert (await client.responses.retrieve(previous)).previous_response_id
    items = [item.type async for item in client.responses.input_items.list(previous, order="asc")]
    assert items == (["message", "function_call", "function_call_output", "message"] * 2)[:-1]


def test_vercels_ai_sdk_completes_a_tool_loop_and_a_second_turn(granite):
    command = ["node", Path(__file__).with_name("ai_sdk.mjs"), f"{granite.url}/v1", KEY]
    run = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout
    )
    assert run["asked"] == ["Lima"]
    assert "24" in run["answers"][0]
    assert "Lima" in run["answers"][1]
    assert "item_reference" in [item.get("type") for item in run["inputs"][-1]]
