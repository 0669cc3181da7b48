"""Tests the conversations and bookkeeping that real clients send."""

import json
import random

import pytest

from llmserve.api.parsing import BodyOptions
from llmserve.chat.conversation import Message, ToolCall
from llmserve.chat.pairing import in_call_order
from llmserve.protocol import surrogates
from tests.formats.corpus import qwen3
from tests.replies import chat_reply, error_reply, response_reply
from tests.unit.conftest import Api
from tests.unit.toys import json_schema

ASK = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.fixture
def api():
    return Api(qwen3(context_length=4096))


def calls(*ids, **rest):
    made = [
        {"id": i, "type": "function", "function": {"name": "f", "arguments": f'{{"of": "{i}"}}'}}
        for i in ids
    ]
    return {"role": "assistant", "tool_calls": made, **rest}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"Result {call_id}"}


def call_item(call_id):
    arguments = f'{{"of": "{call_id}"}}'
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": arguments}


def output_item(call_id):
    return {"type": "function_call_output", "call_id": call_id, "output": f"Result {call_id}"}


async def prompt_of(api, *messages):
    chat_reply(await api.chat(messages=[ASK, *messages]))
    return api.prompt


async def response_prompt_of(api, *items):
    response_reply(await api.respond(input=[ASK, *items]))
    return api.prompt


def outline(text):
    """Reads `AB` as a turn with two calls, `a` as a result, `?` as a user and `!` as an answer."""

    def message(word):
        if word.isupper():
            return Message("assistant", "", tool_calls=tuple(ToolCall(i, "f", "") for i in word))
        if word.islower():
            return Message("tool", "", tool_call_id=word.upper())
        return Message("user" if word == "?" else "assistant", "")

    return list(map(message, text.split()))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("? ABC c a b", "? ABC a b c"),
        ("? AB b ? a", "? AB a b ?"),
        ("? AB b C c a", "? AB a b C c"),
        ("? A B b a", "? A B a b"),
        ("? AB ! b a", "? AB ! a b"),
        ("? AB b a BA a b", "? AB a b BA b a"),
        ("? AB b", "? BA b"),
        ("? AB x b", "? BA b x"),
        ("? AB x y", "? AB x y"),
        ("? AA a a", "? AA a a"),
        ("? A ? A a", "? A ? A a"),
        ("? A ? ! a", "? A ? ! a"),
    ],
)
def test_results_are_paired_with_their_calls(given, wanted):
    assert in_call_order(outline(given)) == outline(wanted)


def test_pairing_loses_no_message():
    generator = random.Random(0)
    for _ in range(500):
        given = outline(" ".join(generator.choices(["AB", "C", "AA", *"aabbcx?!"], k=8)))
        paired = in_call_order(given)
        assert sorted(m.role for m in paired) == sorted(m.role for m in given)


async def test_results_in_another_order_give_the_same_prompt_on_every_route(api):
    wanted = await prompt_of(api, calls("a", "b"), result("a"), result("b"))
    reordered = [calls("a", "b"), result("b"), result("a")]
    assert await prompt_of(api, *reordered) == wanted
    tokenized = await api.post("/tokenize", json={"model": "toy", "messages": [ASK, *reordered]})
    assert tokenized.json()["tokens"] == api.sent.prompt
    items = [call_item("a"), call_item("b"), output_item("b"), output_item("a")]
    assert await response_prompt_of(api, *items) == wanted


def with_notes(value):
    """Adds a client's own keys to every object but a schema."""
    if isinstance(value, list):
        return list(map(with_notes, value))
    if not isinstance(value, dict):
        return value
    notes = {"id": "n", "approxNumTokens": 3, "copilot_mcp_server_name": "git", "_meta": {"a": [1]}}
    notes |= {"provider_specific_fields": {"a": 1}, "images": [], "prefix": False}
    return notes | {k: v if k == "parameters" else with_notes(v) for k, v in value.items()}


async def test_bookkeeping_changes_no_chat_prompt(api):
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": role, "content": parts} for role in ("system", "user", "assistant")]
    messages += [ASK, calls("a"), result("a"), {"role": "function", "name": "f", "content": "1"}]
    fields = {"messages": messages, "tools": [TOOL]}
    chat_reply(await api.chat(**fields))
    wanted = api.prompt, api.sent.grammar
    chat_reply(await api.chat(**{name: with_notes(value) for name, value in fields.items()}))
    assert (api.prompt, api.sent.grammar) == wanted


async def test_bookkeeping_changes_no_responses_prompt(api):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    function = {"type": "function", **FUNCTION}
    fields = {
        "input": [question, thought, call_item("a"), output_item("a")],
        "tools": [function, {"type": "namespace", "name": "n", "tools": [function]}],
    }
    response_reply(await api.respond(**fields))
    wanted = api.prompt, api.sent.grammar
    response_reply(await api.respond(**{name: with_notes(v) for name, v in fields.items()}))
    assert (api.prompt, api.sent.grammar) == wanted


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temprature": 0}, "temprature"),
        ({"stream_options": {"include_usgae": True}}, "stream_options.include_usgae"),
        ({"messages": [ASK, {"role": "assistant", "prefix": True}]}, "messages[1].prefix"),
        ({"messages": [ASK | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": [calls("a") | ASK]}, "messages[0].tool_calls"),
        ({"messages": [ASK, {"role": "assistant", "parts": ["Hi"]}]}, "messages[1].parts"),
        ({"tools": [TOOL | {"strict": True}]}, "tools[0].strict"),
        (
            {"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]},
            "tools[0].function.input_schema",
        ),
    ],
)
async def test_what_would_change_the_output_is_not_taken_for_bookkeeping(api, fields, param):
    error = error_reply(await api.chat(**fields), 400)
    assert (error.param, error.code) == (param, "unsupported_parameter")
    lenient = await Api(body_options=BodyOptions(ignore_unknown_fields=True)).chat(**fields)
    if param.endswith(("images", "tool_calls", "parts")):  # These carry the conversation.
        assert error_reply(lenient, 400).param == param
    else:
        chat_reply(lenient)


async def test_a_bad_value_beside_bookkeeping_is_still_named(api):
    messages = with_notes([{"role": "user", "content": [{"type": "text", "text": 5}]}])
    error = error_reply(await api.chat(messages=messages), 400)
    assert error.param == "messages[0].content[0].text"


BLOCKS = [
    {"type": "thinking", "thinking": "Look it up.", "signature": "s"},
    {"type": "redacted_thinking", "data": "secret"},
]
DETAILS = [
    {"type": "reasoning.summary", "summary": "Looks."},
    {"type": "reasoning.text", "text": "Look it", "index": 0},
    {"type": "reasoning.text", "text": " up.", "index": 0},
    {"type": "reasoning.encrypted", "data": "secret"},
]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_blocks": BLOCKS},
        {"reasoning_details": DETAILS},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Look it up."}]},
        {"reasoning": "Look it up.", "thinking_blocks": BLOCKS, "reasoning_details": DETAILS},
        {"reasoning_text": "Look it up.", "reasoning_opaque": "secret", "thinking_blocks": 7},
        {"thinking": "Look it up."},
        {"content": BLOCKS},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Look it up."}]}]},
    ],
)
async def test_replayed_thinking_reaches_the_template_once(api, fields):
    wanted = await prompt_of(api, calls("a", reasoning_content="Look it up."), result("a"))
    assert "Look it up." in wanted
    assert await prompt_of(api, calls("a", **fields), result("a")) == wanted


@pytest.mark.parametrize(
    "items",
    [
        [{"role": "assistant", "content": "", "thinking_blocks": BLOCKS}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]}],
        [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}
            for text in ("Look it up.", "Now.")
        ],
    ],
)
async def test_replayed_thinking_reaches_the_template_on_responses(api, items):
    prompt = await response_prompt_of(api, *items, call_item("a"), output_item("a"))
    assert (prompt.count("Look it up."), prompt.count("<think>")) == (1, 1)


@pytest.mark.parametrize(("old", "new"), [(50, 1), (1, 3), (10**9, 2)])
async def test_max_completion_tokens_wins_over_max_tokens(api, old, new):
    reply = chat_reply(await api.chat(max_tokens=old, max_completion_tokens=new))
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (new, "length")


async def test_one_constraint_may_be_sent_under_several_names(api):
    schema = {"type": "null"}
    fields = {"guided_json": schema, "structured_outputs": {"json": schema}}
    await api.chat(response_format=json_schema(schema), **fields)
    assert (api.allows("null"), api.allows("1")) == (True, False)


@pytest.mark.parametrize("half", [chr(0xD83D), chr(0xDE00)], ids=["high", "low"])
@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses"])
async def test_half_a_character_becomes_a_replacement_character(api, route, escaped, half):
    text = f"🦜 \\ud83d {half}"
    fields = {
        "chat/completions": {"messages": [{"role": "user", "content": text}]},
        "completions": {"prompt": text},
        "responses": {"input": text},
    }
    body = json.dumps({"model": "toy"} | fields[route], ensure_ascii=escaped)
    response = await api.post(f"/v1/{route}", content=body.encode(errors="surrogatepass"))
    assert response.status_code == 200
    assert "🦜 \\ud83d \ufffd" in api.prompt


async def test_half_a_character_in_json_that_is_sent_as_text_is_replaced_too(api):
    turn = calls("a")
    turn["tool_calls"][0]["function"]["arguments"] = json.dumps({"of": "cut \ud83d"})
    assert '{"of": "cut \ufffd"}' in await prompt_of(api, turn, result("a"))
    await api.complete(guided_json=json.dumps({"const": "\ud83d"}))
    assert api.allows('"\ufffd"')


def test_only_lone_surrogates_are_replaced_wherever_a_window_ends(monkeypatch):
    monkeypatch.setattr(surrogates, "_WINDOW_BYTES", 7)
    generator = random.Random(0)
    for _ in range(1000):
        text = "".join(generator.choices(["\ud83d", "\ude00", "\\", "ud83d", "é", '"'], k=8))
        wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert json.loads(surrogates.without_lone_surrogates(json.dumps(text).encode())) == wanted
