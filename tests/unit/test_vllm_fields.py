"""Checks vLLM's additions to OpenAI's requests, as far as the frontend carries them out."""

import json

import pytest

from llmserve.protocol.card import EXTENSIONS, TextInput
from llmserve.protocol.delta import Delta
from llmserve.routing.table import RoutingTable
from tests.replies import error_reply, sse_data
from tests.unit.conftest import Api
from tests.unit.toys import BOS, END, decoded, hermes, json_schema, toy_card

TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def api():
    return Api(toy_card(extensions=EXTENSIONS))


def chunks_of(response):
    return [json.loads(data) for data in sse_data(response)[:-1]]


def ids(api, text):
    return api.backend.vocabulary.encode_rendered(text)


async def test_a_server_with_one_model_needs_no_name(api):
    assert (await api.chat(model=None)).json()["model"] == "toy"
    assert (await api.post("/tokenize", json={"prompt": "ab"})).json()["count"] == 2
    info = (await api.get("/tokenizer_info")).json()
    assert (info["eos_token"], info["model_max_length"]) == ("<|end|>", 2048)
    assert info["chat_template"] == api.backend.card.tokenizer.chat_template


@pytest.mark.parametrize("other", ["text", "unavailable"])
async def test_a_request_must_choose_between_two_models_even_if_one_is_down(api, other):
    table = api.registry.table
    more = {other: getattr(table, other) | {"other": table.text["toy"]}}
    api.registry.table = RoutingTable(**vars(table) | more)
    assert error_reply(await api.chat(model=None), 400).param == "model"
    assert error_reply(await api.get("/tokenizer_info"), 400).param == "model"
    assert (await api.get("/tokenizer_info?model=toy")).status_code == 200


@pytest.mark.parametrize("route", ["chat", "complete"])
async def test_token_ids_are_the_same_streamed_or_not_and_add_no_chunk(api, route):
    call = getattr(api, route)
    api.backend.replies = ["é EN!"]  # Half a character and half a stop string are held back.
    fields = {"stop": "END", "n": 2, "return_token_ids": True}
    reply = (await call(**fields)).json()
    chunks = chunks_of(await call(stream=True, **fields))
    assert len(chunks) == len(chunks_of(await call(stream=True, stop="END", n=2)))
    for choice in reply["choices"]:
        streamed = [
            c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]
        ]
        assert choice["token_ids"] == [*ids(api, "é EN!"), END]
        assert choice["token_ids"] == [token for c in streamed for token in c["token_ids"]]
        whole, first = (reply, chunks[0]) if route == "chat" else (choice, streamed[0])
        assert whole["prompt_token_ids"] == first["prompt_token_ids"] == api.sent.prompt


async def test_token_ids_pair_with_logprobs_and_end_at_a_stop_string(api):
    for stop, count in (("", 6), ("ll", 4)):
        reply = await api.chat(return_token_ids=True, logprobs=True, stop=stop)
        (choice,) = reply.json()["choices"]
        assert len(choice["token_ids"]) == len(choice["logprobs"]["content"]) == count


async def test_every_chunk_counts_its_choices_tokens_so_far(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, total = chunks_of(
        await api.complete(prompt=["a", "abc"], stream=True, stream_options=options)
    )
    for index, prompt_tokens in enumerate((2, 3)):
        usages = [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 4, 5, 6]
        assert {usage["prompt_tokens"] for usage in usages} == {prompt_tokens}
    assert total["usage"]["total_tokens"] == 17

    api.backend.replies = [hermes(("f", "{}"))]
    *chunks, total = chunks_of(await api.chat(tools=TOOLS, stream=True, stream_options=options))
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert (chunks[0]["usage"]["completion_tokens"], chunks[-1]["usage"]) == (0, total["usage"])


async def test_prompt_logprobs_leave_the_replys_logprobs_as_they_were_asked_for(api):
    reply = (await api.chat(prompt_logprobs=2)).json()
    assert reply["choices"][0]["logprobs"] is None
    assert [*map(int, (key for (key,) in reply["prompt_logprobs"][1:]))] == api.sent.prompt[1:]
    reply = (await api.chat(prompt_logprobs=2, logprobs=True, top_logprobs=1)).json()
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "ab END c"),
        ({"skip_special_tokens": False}, "a<s>b END c"),
        ({"stop": "END", "include_stop_str_in_output": True}, "ab END"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>b END c<|end|>"),
    ],
)
async def test_special_tokens_and_stops_stay_in_the_text_on_request(api, fields, text):
    api.backend.replies = ["a<s>b END c"]
    assert (await api.complete(**fields)).json()["choices"][0]["text"] == text


async def test_a_stop_token_is_left_out_unless_it_is_asked_for(api):
    (stop,) = ids(api, ".")
    api.backend.ending = Delta([stop], "stop")
    for include, text in ((False, "Hello"), (True, "Hello.")):
        reply = await api.complete(stop_token_ids=[stop, END], include_stop_str_in_output=include)
        assert (reply.json()["choices"][0]["text"], api.sent.stop_token_ids) == (text, (stop,))


async def test_an_end_token_does_not_break_a_constraint(api):
    api.backend.replies = ["1"]
    fields = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    reply = await api.chat(response_format=json_schema({"const": 1}), **fields)
    assert reply.json()["choices"][0]["message"]["content"] == "1"


async def test_any_backend_takes_the_models_own_end_tokens_as_stop_tokens():
    api = Api()
    assert (await api.chat(stop_token_ids=[END])).status_code == 200
    assert (
        error_reply(await api.chat(stop_token_ids=[END], ignore_eos=True), 400).param
        == "stop_token_ids"
    )


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"add_special_tokens": False}, "12345"),
        ({"truncate_prompt_tokens": 3}, "<s>45"),
        ({"truncate_prompt_tokens": 3, "add_special_tokens": False}, "345"),
        ({"truncate_prompt_tokens": 99, "prompt": "<s>1"}, "<s>1"),
        ({"truncate_prompt_tokens": 2, "prompt": [BOS, 16, 17]}, "12"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 2045}, "<s>45"),
        ({"truncate_prompt_tokens": 3, "prompt": "0" * 2**20 + "12"}, "<s>12"),
    ],
)
async def test_a_raw_prompt_keeps_its_end(api, fields, prompt):
    assert (await api.complete(**{"prompt": "12345"} | fields)).status_code == 200
    assert api.prompt == prompt


async def test_an_echo_shows_the_truncated_prompt(api):
    reply = await api.complete(prompt="12345", truncate_prompt_tokens=2, echo=True)
    assert reply.json()["choices"][0]["text"] == "5Hello"


async def test_a_chat_keeps_its_end_and_gets_one_bos(api):
    await api.chat(truncate_prompt_tokens=11)
    assert api.prompt == "<|start|>assistant\n"
    await api.chat(add_special_tokens=True)
    assert api.sent.prompt.count(BOS) == 1
    plain = Api(toy_card("{{ messages[0].content }}"))
    await plain.chat(add_special_tokens=True)
    assert plain.prompt == "<s>Hi"


async def test_an_embeddings_input_keeps_its_start():
    api = Api(toy_card(embedding_size=3, context_length=4))
    for given, limit, kept in (("12345", -1, "<s>123"), ("12345", 2, "<s>1"), ([16, 17], 1, "1")):
        body = {"input": given, "truncate_prompt_tokens": limit}
        assert (await api.post("/v1/embeddings", json=body)).status_code == 200
        assert api.prompt == kept


async def test_a_bad_word_is_banned_with_and_without_a_space(api):
    await api.chat(bad_words=[" cat", "cat"])
    assert [decoded(api.backend.vocabulary, word) for word in api.sent.bad_words] == ["cat", " cat"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
        ({"stop_token_ids": [*range(65)]}, "stop_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [16], "bad_words": ["1"]}, "allowed_token_ids"),
        ({"allowed_token_ids": [END], "min_tokens": 1}, "allowed_token_ids"),
        ({"allowed_token_ids": [16], "guided_regex": "1"}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"bad_words": ["x" * 600]}, "bad_words"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "truncation_side"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 0, "beam_width": 2}, "prompt_logprobs"),
        ({"add_special_tokens": False, "beam_width": 2}, "add_special_tokens"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
)
async def test_a_value_that_cannot_be_honoured_is_named(api, fields, param):
    assert error_reply(await api.complete(**fields), 400).param == param
    assert not api.backend.requests


@pytest.mark.parametrize(
    ("field", "value", "param"),
    [
        ("return_token_ids", True, "return_token_ids"),
        ("skip_special_tokens", False, "skip_special_tokens"),
        ("add_special_tokens", False, "prompt"),
    ],
)
async def test_a_backend_that_works_in_text_refuses_what_needs_tokens(field, value, param):
    api = Api(toy_card(text_input=TextInput()))
    assert error_reply(await api.complete(**{field: value}), 400).param == param
