"""Checks /v1/messages against the `anthropic` SDK's types, and against docs/anthropic.md."""

import base64
import json
import random
import re
from pathlib import Path

import anthropic
import httpx2
import pytest
from anthropic import types
from anthropic.types import beta
from pydantic import TypeAdapter

from llmserve.api.anthropic.request import MessagesBody
from llmserve.api.parsing import BodyOptions
from llmserve.protocol.delta import Delta, Prefill
from tests.formats.corpus import card_for, template
from tests.formats.families import source_of
from tests.replies import error_reply, strictly
from tests.unit.conftest import Api
from tests.unit.toys import hermes, toy_card

HI = {"role": "user", "content": "Hi"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": CITY}
LATER = {"name": "later", "input_schema": CITY, "defer_loading": True}
OSLO, LIMA = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}')
FORMAT = {"type": "json_schema", "schema": CITY}
ADAPTIVE = {"type": "adaptive"}
THOUGHT = "<think>\nPonder.\n</think>\n\n"
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}}
_EVENTS = TypeAdapter(types.RawMessageStreamEvent)


def text(content, **rest):
    return {"type": "text", "text": content, **rest}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **rest):
    return {"role": "system", "content": list(blocks), **rest}


def call(call_id, city="Oslo"):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": city}}


def result(call_id, content, **rest):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **rest}


def gemma(**argument):
    """Writes a call as Gemma 4 does, whose format lets text follow it."""
    ((name, value),) = argument.items()
    return f'<|tool_call>call:weather{{{name}:<|"|>{value}<|"|>}}<tool_call|>'


def family(name, **changes):
    return Api(card_for(source_of(name), **changes))


def sdk(api, api_key="-"):
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(api.app))
    return anthropic.AsyncAnthropic(
        base_url="http://test", api_key=api_key, http_client=client, max_retries=0
    )


def post(api, path="", **fields):
    body = {"model": "toy", "max_tokens": 500, "messages": [HI]} | fields
    return api.post(f"/v1/messages{path}", json=body)


async def create(api, **fields):
    response = await post(api, **fields)
    assert response.status_code == 200, response.text
    return strictly(types.Message, response.json())


async def stream(api, **fields):
    response = await post(api, stream=True, **fields)
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", block).groups()
        if name == "error":
            events.append(strictly(types.ErrorResponse, json.loads(data)))
        else:
            events.append(strictly(type(_EVENTS.validate_json(data)), json.loads(data)))
        assert events[-1].type == name
    return events


async def both(api, **fields):
    """Returns the unstreamed reply, after checking that the SDK makes the same of the stream."""
    whole = await create(api, **fields)
    await stream(api, **fields)
    body = {"model": "toy", "max_tokens": 500, "messages": [HI]} | fields
    async with sdk(api).messages.stream(**body) as streamed:
        folded = await streamed.get_final_message()
    without_ids = {"id": True, "content": {"__all__": {"id"}}}
    first, second = (m.model_dump(exclude=without_ids, exclude_none=True) for m in (whole, folded))
    assert first == second
    return whole


def failure(response, status=400):
    assert response.status_code == status, response.text
    body = response.json()
    body["error"].pop("details", None)  # The SDK's exceptions have this, and its models do not.
    return strictly(types.ErrorResponse, body).error


def stopped_blocks(events):
    started = [e.content_block.type for e in events if e.type == "content_block_start"]
    return [started[e.index] for e in events if e.type == "content_block_stop"]


def documented_fields():
    page = (Path(__file__).parents[2] / "docs/anthropic.md").read_text()
    rows = re.findall(r"(?m)^\| (`.*?) \| (yes|no|inert) \|", page)
    return [(name, verdict) for names, verdict in rows for name in re.findall("`(.+?)`", names)]


def test_every_field_has_one_row():
    sdk_types = [
        params
        for package in (types, beta)
        for params in (
            package.message_create_params.MessageCreateParamsStreaming,
            package.MessageCountTokensParams,
        )
    ]
    fields = {name for params in sdk_types for name in params.__annotations__}
    fields |= {*MessagesBody.model_fields, *MessagesBody.ignored_fields}
    assert sorted(name for name, _ in documented_fields()) == sorted(fields)


async def test_each_field_takes_effect_is_ignored_or_is_refused_as_listed():
    api = family("Qwen3", extensions=frozenset({"priority", "cache_salt"}))
    api.headers["x-request-id"] = "same"
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    values = {
        "messages": [user(text("x"))],
        "stream": True,
        "stop_sequences": ["e"],
        "tools": [WEATHER],
        "tool_choice": {"type": "none"},
        "thinking": ADAPTIVE,
        "output_config": {"format": FORMAT},
        "output_format": FORMAT,
        "context_management": {"edits": [edit]},
        "chat_template_kwargs": {"enable_thinking": True},
        **dict.fromkeys(["max_tokens", "top_k", "priority"], 2),
        **dict.fromkeys(["temperature", "top_p"], 0.5),
    }

    async def effect(**fields):
        response = await post(api, **{"max_tokens": 3} | fields)
        assert response.status_code == 200, response.text
        return api.sent, re.sub(r"msg_\w+", "", response.text)

    for name, verdict in documented_fields():
        given = {name: values.get(name, "x")}
        if verdict == "no":
            assert f"'{name}' is not supported" in failure(await post(api, **given)).message
        elif name not in ("model", "context_management"):  # These have tests of their own.
            base = {"tools": [WEATHER]} if name == "tool_choice" else {}
            changed = await effect(**base, **given) != await effect(**base)
            assert changed == (verdict == "yes"), name


async def test_a_stream_has_the_events_that_anthropic_sends(api):
    api.backend.replies = ["Hi"]
    assert [event.type for event in await stream(api)] == [
        "message_start",
        *("content_block_start", *["content_block_delta"] * 2, "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    reply = await both(api)
    assert (reply.content[0].text, reply.stop_reason) == ("Hi", "end_turn")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(api.sent.prompt), 3)


async def test_cache_reads_are_not_input_tokens(api):
    api.backend.replies = [""]
    api.backend.ending.prefill = Prefill(20, cached_tokens=16)
    started = (await stream(api))[0].message
    for usage in (started.usage, (await both(api)).usage):
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (4, 16)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop_sequences": ["x", "ll"]}, (["He"], "stop_sequence", "ll")),
        ({"max_tokens": 2}, (["He"], "max_tokens", None)),
        ({"max_tokens": 0}, ([], "max_tokens", None)),
        ({"max_tokens": 3}, (["Hel"], "max_tokens", None)),
        ({"max_tokens": 4}, (["Hell"], "max_tokens", None)),
        ({"max_tokens": 20_000}, (["Hell"], "model_context_window_exceeded", None)),
    ],
)
async def test_the_stop_reason_says_what_ended_the_reply(api, fields, expected):
    await create(api)
    reply = await both(Api(toy_card(context_length=len(api.sent.prompt) + 4)), **fields)
    assert ([b.text for b in reply.content], reply.stop_reason, reply.stop_sequence) == expected


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Coder", "Mistral Nemo", "Granite 4"])
async def test_a_conversation_has_the_prompt_that_it_has_as_a_chat(name):
    api = family(name, context_length=8192)
    cached = {"cache_control": {"type": "ephemeral"}}
    await create(
        api,
        system=[text("x-anthropic-billing-header: cch=1;"), text("Be"), text("brief.", **cached)],
        tools=[WEATHER | cached],
        thinking=ADAPTIVE,
        messages=[
            HI,
            user(text("there", **cached)),
            assistant({"type": "thinking", "thinking": "Hm.", "signature": "Eq=="}, call("a")),
            assistant({"type": "redacted_thinking", "data": "x"}, call("b", "Lima") | cached),
            user(result("b", [text("Down")], is_error=True), result("a", "Cold"), text("So?")),
            system(text("Hurry.")),
        ],
    )
    prompt = api.prompt
    calls = [
        {"id": call_id, "function": {"name": "weather", "arguments": arguments}}
        for call_id, (_, arguments) in zip("ab", (OSLO, LIMA), strict=True)
    ]
    function = {"name": "weather", "description": "Tells it.", "parameters": CITY}
    messages = [
        {"role": "system", "content": "Be\nbrief."},
        {"role": "user", "content": "Hi\nthere"},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Cold"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: Down"},
        {"role": "user", "content": "So?"},
        {"role": "system", "content": "Hurry."},
    ]
    chat = await api.chat(
        messages=messages, tools=[{"function": function}], reasoning_effort="high"
    )
    assert (chat.status_code, api.prompt) == (200, prompt)


async def test_only_the_line_of_the_billing_header_is_left_out(api):
    await create(api, system="x-anthropic-billing-header: cch=1;\nBe brief.")
    assert api.prompt.startswith("<s><|start|>system\nBe brief.<|end|>")


async def test_a_system_message_can_last_until_the_next_user_message(api):
    old, new = (system(text(word), clear_at="next_user_message") for word in ("OLD", "NEW"))
    await create(api, messages=[HI, old, assistant(text("Yes?")), HI, new])
    assert re.findall("OLD|NEW", api.prompt) == ["NEW"]


async def test_documents_and_search_results_are_read_as_text(api):
    plain = {"type": "text", "media_type": "text/plain", "data": "One"}
    blocks = [
        {"type": "document", "source": plain, "title": "T", "context": "C"},
        {"type": "document", "source": {"type": "content", "content": "Two"}},
        {"type": "search_result", "source": "S", "title": "U", "content": [text("Three")]},
    ]
    await create(api, messages=[user(*(b | {"citations": {"enabled": False}} for b in blocks))])
    assert "user\nTitle: T\nContext: C\nOne\nTwo\nTitle: U\nSource: S\nThree<" in api.prompt


async def test_a_last_message_from_the_assistant_is_continued(api):
    api.backend.replies = ["B)"]
    reply = await both(api, messages=[HI, assistant(text("It is ("))])
    assert api.prompt.endswith("<|start|>assistant\nIt is (")
    assert reply.content[0].text == "B)"


async def test_text_and_calls_are_blocks(api):
    api.backend.replies = ["Wait.\n" + hermes(OSLO, LIMA)]
    reply = await both(api, tools=[WEATHER | {"input_examples": [{"city": "Rome"}]}])
    said, *calls = reply.content
    assert (said.text.strip(), reply.stop_reason) == ("Wait.", "tool_use")
    assert [each.input for each in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert "Rome" in api.prompt


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "auto"}, ["text", "one", "two", "other"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["text", "one", "other"]),
        ({"type": "any"}, ["one", "two", "other"]),
        ({"type": "tool", "name": "weather"}, ["one", "two"]),
        ({"type": "tool", "name": "weather", "disable_parallel_tool_use": True}, ["one"]),
    ],
)
async def test_the_tool_choice_is_enforced(api, choice, allowed):
    replies = {"text": "No", "one": hermes(OSLO), "two": hermes(OSLO, LIMA)}
    replies["other"] = hermes(("other", OSLO[1]))
    api.backend.replies = [replies["one"]]
    await create(api, tools=[WEATHER, WEATHER | {"name": "other"}], tool_choice=choice)
    assert [name for name, reply in replies.items() if api.allows(reply)] == allowed


async def test_a_call_that_is_cut_anywhere_never_looks_complete():
    api = family("Gemma 4")
    api.backend.replies = [whole := gemma(city="Oslo") + gemma(city="Lima") + "So be it."]
    size = len(api.backend.vocabulary.encode_rendered(whole))
    for limit in [*random.Random(1).sample(range(1, size), 15), *range(size - 12, size + 1)]:
        events = await stream(api, tools=[WEATHER], max_tokens=limit)
        reply = await create(api, tools=[WEATHER], max_tokens=limit)
        begun = sum(
            e.type == "content_block_start" and "id" in dict(e.content_block) for e in events
        )
        calls = [block.input for block in reply.content if block.type == "tool_use"]
        has_text = any(e.type == "content_block_delta" and "text" in dict(e.delta) for e in events)
        assert has_text == (limit > size - len("So be it."))
        assert calls == [{"city": "Oslo"}, {"city": "Lima"}][: 2 if has_text else max(0, begun - 1)]
        assert stopped_blocks(events) == [block.type for block in reply.content]
        assert events[-2].delta.stop_reason == reply.stop_reason == "max_tokens"


@pytest.mark.parametrize("after", ["", "Done.", gemma(city="Lima")])
async def test_a_call_that_fails_verification_never_stops_its_block(after):
    api = family("Gemma 4")
    api.backend.replies = [gemma(town="Oslo") + after]
    events = await stream(api, tools=[WEATHER])
    assert (events[1].content_block.type, events[-1].error.type) == ("tool_use", "api_error")
    assert not [event for event in events if event.type.endswith("_stop")]
    assert failure(await post(api, tools=[WEATHER]), 422).type == "api_error"


@pytest.mark.parametrize(("opener", "kind"), [("", "text"), ("<|channel>thought\n", "thinking")])
async def test_a_call_is_verified_even_if_what_follows_it_is_cut(opener, kind):
    api = family("Gemma 4")
    api.backend.replies = [gemma(city="Oslo") + opener + "Done. " * 60]
    reply = await both(api, tools=[WEATHER], max_tokens=80)
    assert [block.type for block in reply.content] == ["tool_use", kind]

    api.backend.replies = [gemma(town="Oslo") + opener + "Done. " * 60]
    events = await stream(api, tools=[WEATHER], max_tokens=80)
    assert events[-1].type == "error"
    assert not [event for event in events if event.type.endswith("_stop")]
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    streamed = (await api.respond(tools=tools, max_output_tokens=80, stream=True)).text
    assert ("response.failed" in streamed, ".done" in streamed) == (True, False)


@pytest.mark.parametrize("name", ["Gemma 4", "gpt-oss"])
async def test_what_follows_a_call_does_not_part_it_from_its_result(name):
    api = family(name)
    messages = [HI, assistant(call("a")), assistant(text("SAID")), user(result("a", "RESULT"))]
    await create(api, messages=messages, tools=[WEATHER], max_tokens=1)
    assert ("SAID" in api.prompt, "RESULT" in api.prompt) == (True, True)

    called = {"type": "function_call", "call_id": "a", "name": OSLO[0], "arguments": OSLO[1]}
    output = {"type": "function_call_output", "call_id": "a", "output": "RESULT"}
    said = {"role": "assistant", "content": "SAID"}
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}

    async def prompt(*turn):
        reply = await api.respond(input=[HI, *turn, output], max_output_tokens=1)
        assert (reply.status_code, "RESULT" in api.prompt) == (200, True)
        return api.prompt

    assert await prompt(called, said) == await prompt(said, called)
    assert await prompt(called, thought, said) == await prompt(thought, said, called)
    assert (await prompt(said, called, said)).count("SAID") == 2


async def test_text_after_a_call_is_kept():
    api = family("Gemma 4")
    api.backend.replies = [gemma(city="Oslo") + "Done."]
    called, said = (await both(api, tools=[WEATHER])).content
    assert (called.name, said.text.strip()) == ("weather", "Done.")


async def test_the_sdk_raises_when_a_stream_fails(api):
    api.backend.ending = Delta([], "cancelled")
    async with sdk(api).messages.stream(model="toy", max_tokens=9, messages=[HI]) as streamed:
        with pytest.raises(anthropic.APIStatusError, match=r"api_error|overloaded_error"):
            await streamed.get_final_message()


async def test_an_output_format_is_enforced(api):
    api.backend.replies = [OSLO[1]]
    reply = await both(api, output_config={"format": FORMAT})
    assert (reply.content[0].text, api.allows(OSLO[1]), api.allows("{}")) == (OSLO[1], True, False)


@pytest.mark.parametrize(
    "loading",
    [
        [
            assistant(call("a")),
            user(result("a", [{"type": "tool_reference", "tool_name": "later"}])),
        ],
        [system({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}})],
        [
            system(
                {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LATER}}
            )
        ],
    ],
)
async def test_a_deferred_tool_is_described_where_it_is_loaded(api, loading):
    tools, its_call = [WEATHER, LATER], hermes(("later", OSLO[1]))
    await create(api, tools=tools)
    before = api.prompt
    assert ("later" in before, api.allows(its_call)) == (False, False)
    await create(api, tools=tools, messages=[HI, *loading])
    assert api.prompt.startswith(before[: before.rindex("Hi")])
    assert ('{"name": "later"' in api.prompt, api.allows(its_call)) == (True, True)
    removal = system({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "later"}})
    await create(api, tools=tools, messages=[HI, *loading, removal])
    assert not api.allows(its_call)


async def test_a_tool_is_described_once_however_often_it_is_named(api):
    references = [{"type": "tool_reference", "tool_name": "later"}] * 3
    messages = [HI, assistant(call("a")), user(result("a", references))]
    await create(api, tools=[WEATHER, LATER], messages=messages)
    assert api.prompt.count('{"name": "later"') == 1


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_thinking_comes_back_to_the_model(display):
    api = family("Qwen3")
    api.backend.replies = [THOUGHT + hermes(OSLO)]
    fields = {"tools": [WEATHER], "thinking": ADAPTIVE | {"display": display}}
    reply = await both(api, **fields)
    thought, called = reply.content
    assert thought.thinking.strip() == {"summarized": "Ponder.", "omitted": ""}[display]
    assert base64.b64decode(thought.signature, validate=True)
    assert reply.usage.output_tokens_details.thinking_tokens > 0
    turn = assistant(*(block.to_dict() for block in reply.content))
    await create(api, **fields, messages=[HI, turn, user(result(called.id, "Cold"))])
    assert api.backend.replies[0] in api.prompt


@pytest.mark.parametrize("thinking", [None, {"type": "disabled"}])
async def test_thinking_is_off_unless_it_is_asked_for(thinking):
    api = family("Qwen3")
    await create(api, thinking=thinking, output_config={"effort": "high"})
    assert api.prompt.endswith("<think>\n\n</think>\n\n")


async def test_a_model_that_always_thinks_is_not_refused():
    api = family("MiniMax M2")
    api.backend.replies = ["Ponder.\n</think>\n\nHello"]
    assert [block.type for block in (await create(api)).content] == ["thinking", "text"]
    api.backend.requests.clear()
    api.backend.replies = ["Ponder." * 9, "Hello"]
    reply = await create(api, thinking={"type": "disabled"})
    assert (reply.content[-1].text, "Ponder" in reply.to_json()) == ("Hello", False)


async def test_a_budget_ends_the_thinking():
    api = family("Qwen3")
    api.backend.replies = ["<think>\n" + "Ponder." * 20, "Hello"]
    thought, said = (await create(api, thinking={"type": "enabled", "budget_tokens": 16})).content
    assert (thought.thinking[:7], len(thought.thinking) < 20, said.text) == (
        "Ponder.",
        True,
        "Hello",
    )


async def test_the_latest_effort_applies():
    api = family("gpt-oss")
    for effort, fields in {
        "high": {},
        "low": {"output_config": {"effort": "low"}},
        "medium": {
            "output_config": {"effort": "low"},
            "messages": [HI, system(output_config={"effort": "medium"})],
        },
    }.items():
        await create(api, thinking=ADAPTIVE, **fields)
        assert f"Reasoning: {effort}" in api.prompt


async def test_thinking_is_inert_on_a_model_that_does_not_reason():
    api = family("Granite 4")
    api.headers["x-request-id"] = "same"
    await create(api)
    for kind in ("adaptive", "disabled", "between_tools"):
        await create(api, thinking={"type": kind}, output_config={"effort": "max"})
    await create(api, thinking={"type": "enabled", "budget_tokens": 1})
    assert api.backend.requests == [api.sent] * 5


@pytest.mark.parametrize(
    ("keep", "shown"), [("all", "123"), ({"type": "thinking_turns", "value": 1}, "23")]
)
async def test_older_thinking_can_be_cleared(keep, shown):
    api = Api(card_for(source_of("Qwen3").replace("loop.index0 > ns.last_query_index", "true")))
    one, two, three = ({"type": "thinking", "thinking": f"Idea{n}"} for n in "123")
    messages = [HI, assistant(one, text("Yes?")), HI, assistant(two, call("a"))]
    messages += [user(result("a", "Cold")), assistant(three, call("b")), user(result("b", "Cold"))]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    await create(api, messages=messages, context_management={"edits": edits})
    assert "".join(re.findall(r"Idea(\d)", api.prompt)) == shown


async def test_tokens_are_counted_without_the_engine():
    api = family("Qwen3")
    body = {"model": "toy", "system": "Be brief.", "messages": [HI], "tools": [WEATHER]}
    counted = await sdk(api).beta.messages.count_tokens(**body)
    assert not api.backend.requests
    assert counted.input_tokens == (await create(api, **body)).usage.input_tokens


async def test_images_reach_the_engine_which_counts_them():
    api = Api(card_for(template("trl/qwen3_vl"), takes_images=True))
    messages = [user(PNG, text("Hi")), assistant(call("a")), user(result("a", [PNG]))]
    await create(api, messages=messages)
    assert [image.data for image in api.sent.images] == [b"png"] * 2
    api.backend.replies = [""]
    api.backend.ending.prefill = Prefill(777)
    response = await post(api, "/count_tokens", messages=messages)
    assert (response.json(), api.sent.max_tokens) == ({"input_tokens": 777}, 1)


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}
CITED = {"type": "document", "source": {"type": "text", "data": ""}, "citations": {"enabled": True}}
BLOCK = "messages[0].content[0]"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "'tools[0].type' is not"),
        ({"tools": [WEATHER | {"allowed_callers": ["code"]}]}, "'tools[0].allowed_callers'"),
        ({"tools": [{"name": "f"}]}, "'tools[0].input_schema'"),
        ({"tools": [WEATHER, WEATHER]}, "'tools' has more than one"),
        ({"tools": [LATER]}, "must not be deferred"),
        ({"tool_choice": {"type": "any"}}, "'tool_choice'"),
        ({"tools": [WEATHER, LATER], "tool_choice": {"type": "tool", "name": "later"}}, "deferred"),
        ({"messages": [user(PDF)]}, f"'{BLOCK}.source' is not supported"),
        ({"messages": [user(CITED)]}, f"'{BLOCK}.citations' is not supported"),
        ({"messages": [user(PNG)]}, "cannot read images"),
        ({"messages": [user(PNG | {"source": {"type": "base64", "data": "?"}})]}, "source.data'"),
        ({"messages": [user(PNG | {"source": {"type": "url", "url": "x"}})]}, "not fetched"),
        ({"messages": [user({"type": "container_upload"})]}, f"'{BLOCK}.type'"),
        ({"messages": [user(result("a", "", status="running"))]}, f"'{BLOCK}.status'"),
        ({"messages": [user(result("a", [{"type": "tool_reference", "tool_name": "f"}]))]}, "'f'"),
        (
            {"messages": [assistant({"type": "thinking", "signature": "bGxtc2VydmUx?"})]},
            "signature",
        ),
        ({"messages": [HI, assistant(call("a"))]}, "'messages[1]' is not supported"),
        ({"messages": [system()]}, "'messages'"),
        (
            {"context_management": {"edits": [{"type": "compact_20260112", "trigger": 1}]}},
            "].type'",
        ),
        ({"output_config": {"task_budget": {}}}, "'output_config.task_budget'"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT}, "cannot both"),
        ({"output_format": FORMAT | {"schema": {"type": "x"}}}, "'output_format'"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(api, fields, expected):
    error = failure(await post(api, **fields))
    assert error.type == "invalid_request_error"
    assert expected in error.message


async def test_a_thread_is_never_ignored():
    api = Api(body_options=BodyOptions(ignore_unknown_fields=True))
    await create(api, unknown=1)
    with pytest.raises(types.ThreadUnsupportedRequestError, match="'thread' is not supported"):
        await sdk(api).beta.messages.thread(model="toy", max_tokens=9).send(HI)


async def test_a_full_context_has_the_words_that_claude_code_looks_for(api):
    messages = [user(text("x" * 2100))]
    size = (await post(api, "/count_tokens", messages=messages)).json()["input_tokens"]
    error = failure(await post(api, messages=messages))
    assert error.message == f"prompt is too long: {size} tokens > 2047 maximum"
    error = failure(await post(api, messages=[user(text("x" * 500_000))]))
    assert error.message.startswith("prompt is too long: ")


async def test_either_header_may_hold_the_key():
    api = Api(keys=["secret"])
    body = {"model": "toy", "max_tokens": 9, "messages": [HI]}
    assert len((await sdk(api, "secret").beta.messages.create(**body))._request_id) == 24
    for key, token in (("secret", "other"), ("other", "secret")):
        api.headers.update({"x-api-key": key, "authorization": f"Bearer {token}"})
        await create(api)
    with pytest.raises(anthropic.AuthenticationError) as raised:
        await sdk(api, "wrong").messages.create(**body)
    assert raised.value.body["error"]["type"] == "authentication_error"
    assert raised.value.request_id == raised.value.response.headers["x-request-id"]


async def test_only_its_own_paths_have_anthropics_errors(api):
    assert failure(await post(api, model="other"), 404).type == "not_found_error"
    failure(await post(api, "/batches"), 404)
    error_reply(await post(api, "2"), 404)


async def test_each_sdk_gets_its_own_list_of_models(api):
    client = sdk(api)
    (listed,) = [model async for model in client.models.list()]
    assert listed == await client.models.retrieve("toy")
    assert strictly(types.ModelInfo, listed.to_dict(mode="json")).max_input_tokens == 2048
    with pytest.raises(anthropic.NotFoundError):
        await client.models.retrieve("other")
    assert (await api.openai.models.retrieve("toy")).owned_by == "llmserve"
