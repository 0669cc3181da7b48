import openai
import pytest

from llmserve.protocol.delta import failed
from tests.formats.corpus import qwen3
from tests.replies import error_reply, response_events, response_reply
from tests.unit.conftest import Api
from tests.unit.toys import hermes

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": True}
CALL = hermes(("weather", '{"city": "Oslo"}'))


@pytest.fixture
def api():
    return Api(qwen3(context_length=2048))


def without_ids(response):
    varying = {"id": True, "created_at": True, "completed_at": True}
    return response.model_dump(exclude=varying | {"output": {"__all__": {"id", "call_id"}}})


async def test_a_response(api):
    response = response_reply(await api.respond(instructions="Be brief.", metadata={"a": "b"}))
    assert api.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<")
    assert (response.status, response.output_text, response.metadata) == (
        "completed",
        "Hello",
        {"a": "b"},
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(api.sent.prompt), 6)


@pytest.mark.parametrize("generated", ["", "Hi", "<think>Hm</think>Wait." + CALL])
@pytest.mark.parametrize("limit", [None, 9, 75])
async def test_a_stream_ends_in_the_unstreamed_response(api, generated, limit):
    api.backend.replies = [generated]
    fields = {"tools": [WEATHER], "max_output_tokens": limit}
    whole = response_reply(await api.respond(**fields))
    events = response_events(await api.respond(**fields, stream=True))
    assert without_ids(events[-1].response) == without_ids(whole)
    is_cut = limit is not None and limit <= len(generated)
    assert events[-1].type == ("response.incomplete" if is_cut else "response.completed")
    assert whole.output[-1].status == whole.status


async def test_the_order_of_a_streams_events(api):
    api.backend.replies = ["<think>a</think>b" + hermes(("weather", "{}"))]
    events = response_events(await api.respond(tools=[WEATHER], stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]


async def test_output_items_can_be_sent_back_as_one_turn(api):
    api.backend.replies = ["<think>Hm</think>Wait." + CALL, "Cold."]
    async with api.openai.responses.stream(model="toy", input="Oslo?", tools=[WEATHER]) as stream:
        output = (await stream.get_final_response()).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "-3"}
    items = [{"role": "user", "content": "Oslo?"}, *(item.model_dump() for item in output), result]
    assert response_reply(await api.respond(input=items, tools=[WEATHER])).output_text == "Cold."
    assert f"assistant\n<think>\nHm\n</think>\n\nWait.\n{CALL}<|im_end|>" in api.prompt
    assert "<tool_response>\n-3\n</tool_response>" in api.prompt


async def test_text_format_is_enforced(api):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}}
    api.backend.replies = ["1", "one"]
    assert response_reply(await api.respond(text=text)).output_text == "1"
    assert error_reply(await api.respond(text=text), 422).param == "text.format"


async def test_a_failure_in_mid_stream_makes_the_sdk_raise(api):
    api.backend.ending = failed("failed", "It broke.")
    last = response_events(await api.respond(stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")
    with pytest.raises(openai.APIError, match="It broke"):
        [_ async for _ in await api.openai.responses.create(model="toy", input="Hi", stream=True)]


async def test_a_call_that_fails_verification_is_never_announced_as_done(api):
    api.backend.replies = [hermes(("weather", '{"city": 1}'), ("weather", "{}"))]
    events = response_events(await api.respond(tools=[WEATHER], stream=True))
    assert not [event for event in events if event.type.endswith(".done")]
    assert [item.status for item in events[-1].response.output] == ["incomplete"]


async def test_a_request_as_codex_sends_it(api):
    namespace = {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}
    api.backend.replies = [hermes(("sky.weather", "{}"))]
    response = response_reply(
        await api.respond(
            input=[
                {
                    "type": "message",
                    "role": "developer",
                    "content": [{"type": "input_text", "text": "Go"}],
                }
            ],
            tools=[WEATHER, namespace, {"type": "web_search", "external_web_access": False}],
            store=False,
            include=["reasoning.encrypted_content"],
            reasoning={"summary": "auto"},
            prompt_cache_key="k",
            client_metadata={"a": "b"},
        )
    )
    assert (response.output[0].namespace, response.output[0].name) == ("sky", "weather")
    assert [tool.type for tool in response.tools] == ["function", "namespace"]
    assert "web_search" not in api.prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"truncation": "middle"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"max_output_tokens": 9999}, "max_output_tokens"),
    ],
)
async def test_what_cannot_be_honoured_is_named(api, fields, param):
    assert error_reply(await api.respond(**fields, stream=True), 400).param == param
