"""Reads replies as strictly as the `openai` SDK's types allow."""

import json
import re

from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, TypeAdapter

# llmserve adds these fields to OpenAI's objects. Any other unknown field fails a test.
EXTENSIONS = {
    "max_model_len",
    "capabilities",
    "parent",
    "score",
    "version",
    "versions",
    "reasoning_content",
    "reasoning",
    "formats",
    "store",  # OpenAI's responses have it, though the SDK's type does not.
}

_EXTRA_EVENT_FIELDS = {
    "response.failed": {"error"},  # llmserve adds it so that SDKs raise.
    "response.function_call_arguments.done": {"name"},  # OpenAI's schema requires it.
}
_RESPONSE_EVENTS = TypeAdapter(ResponseStreamEvent)


def strictly(reply_type, data):
    parsed = reply_type.model_validate_json(json.dumps(data), strict=True)
    assert set(_unknown_fields(parsed)) <= EXTENSIONS
    return parsed


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for item in value:
            yield from _unknown_fields(item)


def chat_reply(response):
    assert response.status_code == 200, response.text
    for choice in response.json()["choices"]:
        # OpenAI's schema requires these, though the SDK does not.
        assert "logprobs" in choice
        assert {"content", "refusal"} <= choice["message"].keys()
    return strictly(ChatCompletion, response.json())


def completion_reply(response):
    assert response.status_code == 200, response.text
    return strictly(Completion, response.json())


def sse_data(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [event.removeprefix("data: ") for event in events]


def chat_chunks(response):
    *chunks, done = sse_data(response)
    assert done == "[DONE]"
    return [strictly(ChatCompletionChunk, json.loads(chunk)) for chunk in chunks]


def completion_chunks(response):
    *data, done = sse_data(response)
    assert done == "[DONE]"
    chunks = [json.loads(chunk) for chunk in data]
    for chunk in chunks:
        # OpenAI sends null until the last chunk, which its own type does not allow.
        ended = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in chunk["choices"]]
        strictly(Completion, chunk | {"choices": ended})
    return chunks


def response_reply(response):
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def response_events(response):
    assert response.status_code == 200, response.text
    events = []
    for number, block in enumerate(response.text.removesuffix("\n\n").split("\n\n")):
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", block).groups()
        event = _RESPONSE_EVENTS.validate_json(data, strict=True)
        assert (event.type, event.sequence_number) == (name, number)
        assert set(_unknown_fields(event)) - {"store"} == _EXTRA_EVENT_FIELDS.get(name, set())
        events.append(event)
    return events


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def error_reply(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    return error_object(response.json())


def error_object(body):
    assert body.keys() == {"error"}
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return strictly(ErrorObject, body["error"])


def total(exposition, name, **labels):
    """Returns what PromQL's `sum(name{labels})` would."""
    # Triton's counters lack the suffix, and this parser adds it.
    return sum(
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
    )


def assert_valid_exposition(exposition):
    lines = exposition.splitlines()
    declared = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    families = list(text_string_to_metric_families(exposition))
    assert len(declared) == len(set(declared)) == len(families)
    series = [(s.name, frozenset(s.labels.items())) for f in families for s in f.samples]
    assert len(series) == len(set(series))
