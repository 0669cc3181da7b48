"""Checks `truncation: auto` on /v1/responses."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmserve.api.openai.responses import truncation
from llmserve.chat.conversation import Message, ToolCall
from tests.formats.corpus import qwen3
from tests.replies import error_reply, response_reply
from tests.unit.conftest import Api


def turns(count):
    for n in range(count):
        yield {"role": "user", "content": f"Question {n}. " + "x" * 60}
        yield {"role": "assistant", "content": f"Answer {n}."}


def numbers(word, prompt):
    return list(map(int, re.findall(rf"{word} (\d+)", prompt)))


async def test_the_oldest_turns_go_and_the_instructions_stay(monkeypatch):
    api, encoded = Api(qwen3(context_length=1024)), []
    prepare = truncation.prepare_chat
    monkeypatch.setattr(truncation, "prepare_chat", lambda *a: encoded.append(1) or prepare(*a))
    items = [{"role": "developer", "content": "RULES"}, *turns(200)][:-1]
    fields = {"input": items, "instructions": "BRIEF", "max_output_tokens": 100}
    assert error_reply(await api.respond(**fields), 400).code == "context_length_exceeded"
    assert response_reply(await api.respond(**fields, truncation="auto")).truncation == "auto"
    first, *_ = questions = numbers("Question", api.prompt)
    assert questions == list(range(first, 200))
    assert numbers("Answer", api.prompt) == questions[:-1]
    assert ("BRIEF" in api.prompt, "RULES" in api.prompt, api.sent.max_tokens) == (True, True, 100)
    assert len(encoded) <= 8


async def test_a_growing_conversation_keeps_its_prefix_for_several_turns():
    api, previous, prompts = Api(qwen3(context_length=4096)), None, []
    for question in list(turns(70))[::2]:
        reply = await api.respond(
            input=[question], previous_response_id=previous, truncation="auto"
        )
        previous = response_reply(reply).id
        prompts.append(api.prompt)
        assert api.sent.max_tokens >= 1024
    assert numbers("Question", prompts[20]) == list(range(21))
    assert sum(not later.startswith(earlier) for earlier, later in pairwise(prompts)) in (2, 3)


async def test_an_agents_loop_loses_its_oldest_calls_and_keeps_its_task():
    api, items = Api(qwen3(context_length=1024)), [{"role": "user", "content": "TASK"}]
    for n in range(20):
        call = {"call_id": str(n), "name": "f", "arguments": f'{{"a": "Call {n}"}}'}
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": str(n), "output": f"Result {n}"})
    response_reply(await api.respond(input=items, truncation="auto"))
    calls = numbers("Call", api.prompt)
    assert calls == numbers("Result", api.prompt) == list(range(calls[0], 20))
    assert (calls[0] > 0, "TASK" in api.prompt) == (True, True)


@pytest.mark.parametrize("rounds", [0, 20])
async def test_user_messages_in_a_row_are_one_turn(rounds):
    api = Api(qwen3(context_length=1024))
    document = {"role": "user", "content": "DOCUMENT" + "d" * (200 if rounds else 800)}
    rules = {"role": "developer", "content": "RULES"}
    items = [*turns(9), document, rules, {"role": "user", "content": "Summarise the above."}]
    for n in map(str, range(rounds)):
        items.append({"type": "function_call", "call_id": n, "name": "f", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": n, "output": "Done."})
    response_reply(await api.respond(input=items, truncation="auto"))
    assert ("DOCUMENT" in api.prompt, "Question 0" in api.prompt) == (True, False)
    document["content"] *= 5
    error = error_reply(await api.respond(input=items, truncation="auto"), 400)
    assert error.code == "context_length_exceeded"


async def test_if_no_cut_leaves_the_default_room_turns_go_only_until_the_prompt_fits():
    api = Api(qwen3(context_length=8192))
    fields = {"instructions": "i" * 6200, "truncation": "auto"}
    response_reply(await api.respond(input=[*turns(9)][:-1], **fields))
    assert numbers("Question", api.prompt) == list(range(9))
    response_reply(await api.respond(input=[*turns(45)][:-1], **fields))
    assert 1 < len(numbers("Question", api.prompt)) < 45


async def test_a_last_turn_is_never_cut():
    api = Api(qwen3(context_length=1024))
    items = [*turns(2), {"role": "user", "content": "y" * 900}]
    response_reply(await api.respond(input=items, truncation="auto"))
    assert ("y" * 900 in api.prompt, "Question" in api.prompt) == (True, False)
    items[-1]["content"] *= 2
    error = error_reply(await api.respond(input=items, truncation="auto"), 400)
    assert error.code == "context_length_exceeded"


@given(st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool"])), st.randoms())
def test_no_cut_parts_a_call_from_its_result(roles, random):
    messages, waiting = [], []
    for n, role in enumerate(roles):
        if role == "call":
            waiting += (ids := [f"{n}a", f"{n}b"])
            calls = tuple(ToolCall(each, "f", "{}") for each in ids)
            messages.append(Message("assistant", str(n), tool_calls=calls))
        elif role != "tool":
            messages.append(Message(role, str(n)))
        elif waiting:
            answered = waiting.pop(random.randrange(len(waiting)))
            messages.append(Message("tool", str(n), tool_call_id=answered))
    for cut in truncation.spaced_cuts(messages, 0):
        kept = truncation.kept(messages, cut)
        calls = {call.id for message in kept for call in message.tool_calls} - set(waiting)
        assert calls == {message.tool_call_id for message in kept if message.role == "tool"}
        assert kept[-1:] == messages[-1:]
        assert all(message in kept for message in messages if message.role == "system")
        assert all(m in kept for m in [m for m in messages if m.role == "user"][-1:])
