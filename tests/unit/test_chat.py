import json

import pytest

from llmserve.protocol.delta import failed
from llmserve.protocol.tasks import Sampling
from tests.replies import (
    chat_chunks,
    chat_reply,
    error_object,
    error_reply,
    sse_data,
    streamed_text,
    total,
)
from tests.unit.conftest import Api
from tests.unit.toys import toy_card

PROMPT = "<s><|start|>user\nHi<|end|><|start|>assistant\n"
PROMPT_TOKENS = 21


async def test_a_reply(api):
    reply = chat_reply(await api.chat())
    assert api.prompt == PROMPT
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello", "stop")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 6, 27)


async def test_a_stream_has_the_role_first_and_one_reason_last(api):
    chunks = chat_chunks(await api.chat(stream=True))
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 6
    assert [choice.delta.content for choice in choices] == ["", *"Hello", None]
    assert [choice.finish_reason for choice in choices] == [None] * 6 + ["stop"]
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": True}])
async def test_usage_is_streamed_only_when_asked_for(api, options):
    *chunks, last = chat_chunks(await api.chat(stream=True, stream_options=options))
    assert all(chunk.usage is None for chunk in chunks)
    if options == {"include_usage": True}:
        assert all("usage" in chunk.model_fields_set for chunk in chunks)
        assert (last.choices, last.usage.total_tokens) == ([], 27)
    else:
        assert last.usage is None


@pytest.mark.parametrize(
    ("generated", "returned", "cancelled"),
    [("aENDb", "a", 2), ("aEN", "aEN", 0), ("鱻 🦜", "鱻 🦜", 0)],
)
async def test_stop_strings_are_held_back_and_trimmed(api, generated, returned, cancelled):
    api.backend.replies = [generated]
    assert chat_reply(await api.chat(stop=["END"])).choices[0].message.content == returned
    assert streamed_text(chat_chunks(await api.chat(stop="END", stream=True))) == returned
    assert api.backend.cancelled == cancelled


async def test_stop_strings_wait_for_min_tokens(api):
    api.backend.replies = ["x.y.z"]
    assert chat_reply(await api.chat(stop=".", min_tokens=2)).choices[0].message.content == "x.y"


async def test_the_default_limit_is_the_rest_of_the_context(api):
    await api.chat()
    assert api.sent.max_tokens == 2048 - PROMPT_TOKENS


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
async def test_a_cut_is_reported_as_length(api, name):
    choice = chat_reply(await api.chat(**{name: 3})).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hel", "length")


async def test_unset_and_null_sampling_fields_come_from_the_model():
    api = Api(toy_card(defaults=Sampling(temperature=0.6, top_p=0.9, top_k=20)))
    await api.chat(temperature=None, top_p=0.5, stop=None, tools=None, anything=None)
    assert api.sent.sampling == Sampling(temperature=0.6, top_p=0.5, top_k=20)


async def test_every_sampling_field_reaches_the_engine(api):
    fields = {
        "temperature": 0.5,
        "top_p": 0.6,
        "top_k": 7,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "seed": 3,
        "min_tokens": 2.0,
        "ignore_eos": True,
    }
    chat_reply(await api.chat(**fields, logit_bias={"5": -100}))
    assert api.sent.sampling == Sampling(**fields, logit_bias={5: -100})


async def test_choices_get_their_own_seeds_and_share_the_prompt(api):
    api.backend.replies = ["a", "bb", "ccc"]
    reply = chat_reply(await api.chat(n=3, seed=-1))
    assert [(c.index, c.message.content) for c in reply.choices] == [
        (0, "a"),
        (1, "bb"),
        (2, "ccc"),
    ]
    assert [request.sampling.seed for request in api.backend.requests] == [2**63 - 1, 0, 1]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (PROMPT_TOKENS, 9)


async def test_logprobs_are_finite_and_encode_partial_characters(api):
    api.backend.replies = ["é"]
    fields = {"logprobs": True, "top_logprobs": 2}
    content = chat_reply(await api.chat(**fields)).choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in content] == [
        ("bytes:\\xc3", [0xC3]),
        ("bytes:\\xa9", [0xA9]),
    ]
    assert [other.logprob for other in content[0].top_logprobs] == [-0.25, -9999]
    choices = [chunk.choices[0] for chunk in chat_chunks(await api.chat(**fields, stream=True))]
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == content


async def test_every_role_and_content_type_reaches_the_prompt(api):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    call = {"id": "1", "type": "function", "function": {"name": "A5", "arguments": "{}"}}
    custom = {"id": "2", "type": "custom", "custom": {"name": "A6", "input": "A7"}}
    messages = [
        {"role": "system", "content": parts("S1")},
        {"role": "developer", "content": "D1"},
        {"role": "user", "content": parts("U1", "U2"), "name": "U3"},
        {"role": "assistant", "content": [*parts("A1"), {"type": "refusal", "refusal": "A2"}]},
        {"role": "assistant", "content": None, "refusal": "A3", "annotations": [], "audio": None},
        {"role": "assistant", "function_call": {"name": "A4", "arguments": ""}},
        {"role": "function", "name": "A4", "content": "F1"},
        {"role": "assistant", "tool_calls": [call, custom]},
        {"role": "tool", "tool_call_id": "1", "content": parts("T1")},
    ]
    chat_reply(await api.chat(messages=messages))
    texts = ["S1", "D1", "U1\nU2", "U3", "F1", "T1", *(f"A{n}" for n in range(1, 8))]
    assert [text for text in texts if text not in api.prompt] == []


async def test_a_failure_in_mid_stream_is_one_error_event(api):
    api.backend.ending = failed("failed", "It broke.")
    *chunks, last = map(json.loads, sse_data(await api.chat(stream=True)))
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 6
    assert error_object(last).message == "It broke."


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_before_the_first_token_has_its_own_status(api, stream):
    api.backend.replies, api.backend.ending = [""], failed("unavailable", "Gone.")
    assert error_reply(await api.chat(stream=stream), 503).code == "model_unavailable"


async def test_one_failed_choice_stops_the_others(api):
    api.backend.replies, api.backend.ending = ["", "long"], failed("failed", "It broke.")
    error_reply(await api.chat(n=2), 500)
    assert api.backend.cancelled == 1


async def test_an_internal_error_is_not_described_to_the_client(api, monkeypatch):
    def explode(*_):
        raise OSError("/secret/path")

    monkeypatch.setattr(api.backend, "start", explode)
    assert "secret" not in error_reply(await api.chat(), 500).message


async def test_requests_are_counted_by_outcome(api):
    await api.chat()
    await api.chat(max_tokens=10**6)
    await api.chat(model="a name that must not become a label")
    api.backend.ending = failed("failed", "It broke.")
    await api.chat(stream=True)
    metrics = (await api.get("/metrics")).text
    counts = {
        outcome: total(metrics, "llmserve_requests_total", outcome=outcome, route="chat")
        for outcome in ("success", "refused", "failed")
    }
    assert counts == {"success": 1, "refused": 2, "failed": 1}
    assert "label" not in metrics
    assert total(metrics, "llmserve_completion_tokens_total", model="toy") == 11
    assert total(metrics, "llmserve_time_to_first_token_seconds_count") == 2
    assert total(metrics, "llmserve_inter_token_latency_seconds_count") == 9
    assert total(metrics, "llmserve_request_duration_seconds_count") == 1
