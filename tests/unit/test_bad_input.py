import select
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types import Model

from llmserve.api.openai.chat import ChatBody
from llmserve.api.parsing import BodyOptions
from tests.replies import chat_reply, error_reply, strictly
from tests.unit.conftest import Api
from tests.unit.toys import toy_card


def with_message(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def with_tool_call(function):
    call = {"id": "1", "type": "function", "function": function}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def with_image(url):
    return with_message([{"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        (with_message("Hi", role="robot"), "messages[0].role"),
        (with_message("Hi", role="tool"), "messages[0].tool_call_id"),
        (with_message(None), "messages[0].content"),
        (with_message(5), "messages[0].content"),
        (with_message([{"type": "text"}]), "messages[0].content[0].text"),
        (with_message([{"type": "text", "text": 5}]), "messages[0].content[0].text"),
        (with_message([{"type": "video"}]), "messages[0].content[0].type"),
        (
            with_tool_call({"name": "f", "arguments": {}}),
            "messages[0].tool_calls[0].function.arguments",
        ),
        (with_tool_call({"arguments": ""}), "messages[0].tool_calls[0].function.name"),
        (with_image("data:image/png;base64,?"), "messages[0].content[0].image_url.url"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 0}, "max_completion_tokens"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
async def test_a_bad_value_is_named_before_any_stream(api, fields, param, stream):
    error = error_reply(await api.chat(**fields, stream=stream), 400)
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert param in error.message
    assert api.backend.requests == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"no_such_field": 1}, "no_such_field"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"chat_template_kwargs": {"chat_template": "MARK"}}, "chat_template_kwargs.chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"chat_template_kwargs": {"bos_token": "MARK"}}, "chat_template_kwargs.bos_token"),
        ({"guided_regex": "a", "min_tokens": 1}, "min_tokens"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        (with_image("data:image/png;base64,AAAA"), "messages"),
        ({"store": True}, "store"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"chat_template": "MARK"}, "chat_template"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        (with_message([{"type": "input_audio", "input_audio": {}}]), "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(api, fields, param):
    error = error_reply(await api.chat(**fields), 400)
    assert (error.param, error.code) == (param, "unsupported_parameter")


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True},
        {"logit_bias": {"1": 1}},
        {"presence_penalty": 1},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_what_the_engine_lacks_is_refused_by_name(fields):
    error = error_reply(await Api(toy_card(features=frozenset())).chat(**fields), 400)
    assert ([error.param], error.code) == (list(fields), "unsupported_parameter")


async def test_fields_that_ask_for_nothing_are_accepted(api):
    api.headers["x-request-id"] = "same"
    chat_reply(await api.chat(user="u", metadata={"a": "b"}, store=False, modalities=["text"]))
    chat_reply(await api.chat(litellm_trace_id="t", x_span="s", reasoning_effort="none"))
    assert api.backend.requests[0] == api.backend.requests[1]


async def test_an_operator_can_have_unknown_fields_ignored():
    api = Api(body_options=BodyOptions(ignore_unknown_fields=True))
    messages = [{"role": "user", "content": "Hi", "mood": "calm"}]
    chat_reply(await api.chat(messages=messages, no_such_field=1, chat_template="MARK"))
    assert "MARK" not in api.prompt
    assert error_reply(await api.chat(temperature=9), 400).param == "temperature"


async def test_neither_images_nor_schemas_are_fetched():
    api = Api(toy_card(takes_images=True))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        assert "not fetched" in error_reply(await api.chat(**with_image(url)), 400).message
        assert "fetched" in error_reply(await api.chat(guided_json={"$ref": url}), 400).message
        chat_reply(await api.chat(guided_json={"$schema": url, "$id": url}, max_tokens=1))
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"model": "\\ud80"}',
        b'{"n": NaN}',
        b'{"a": "\xff"}',
        b"[" * 9999,
    ],
    ids=range(8),
)
async def test_broken_json(api, body):
    error = error_reply(await api.post("/v1/chat/completions", content=body), 400)
    assert "request body" in error.message


async def test_a_chunked_body_over_the_limit(api):
    async def chunks():
        for _ in range(64):
            yield b" " * 2**20
        yield b" "

    assert error_reply(await api.post("/v1/completions", content=chunks()), 413).code


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("ab", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "text", "json_schema", "function"]),
            inner | st.sampled_from(["text", "user", "assistant", "json_schema", "function"]),
            max_size=3,
        )
    ),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(name=st.sampled_from(sorted(ChatBody.model_fields)), value=JSON)
async def test_no_value_of_any_field_is_a_server_error(api, name, value):
    assert (await api.chat(**{name: value})).status_code in (200, 400, 404, 422)


async def test_a_prompt_beyond_the_context_gives_both_counts(api):
    error = error_reply(await api.chat(**with_message("x" * 3000), stream=True), 400)
    assert (error.code, error.param) == ("context_length_exceeded", "messages")
    assert "2048" in error.message
    assert "3019" in error.message


async def test_a_limit_beyond_the_context_gives_both_counts(api):
    error = error_reply(await api.chat(max_completion_tokens=2028), 400)
    assert (error.code, error.param) == ("context_length_exceeded", "max_completion_tokens")
    assert "2048" in error.message
    assert "21 in the messages, 2028 in the completion" in error.message
    chat_reply(await api.chat(max_completion_tokens=2027))


async def test_an_unknown_model(api):
    for response in (await api.chat(model="gpt"), await api.get("/v1/models/gpt")):
        error = error_reply(response, 404)
        assert (error.code, error.param) == ("model_not_found", "model")


async def test_chat_needs_a_template():
    assert "/v1/completions" in error_reply(await Api(toy_card(None)).chat(), 400).message


async def test_unknown_routes_and_methods_get_openai_errors(api):
    error_reply(await api.get("/v1/nothing"), 404)
    error_reply(await api.get("/v1/chat/completions"), 405)


async def test_models_are_listed_with_their_context_length():
    api = Api(toy_card(names=["owner/toy", "toy"]))
    listed = (await api.get("/v1/models")).json()["data"]
    assert [(m["id"], strictly(Model, m).max_model_len) for m in listed] == [
        ("owner/toy", 2048),
        ("toy", 2048),
    ]
    assert (await api.get("/v1/models/owner/toy")).json() == listed[0]
