"""A thinking budget ends the reasoning in the model's own format, and the answer follows."""

import pytest

from llmserve.protocol.card import TextInput
from llmserve.protocol.delta import Prefill
from tests.formats.families import source_of
from tests.formats.reference import OSLO, QUESTION, WEATHER, Model, Turn
from tests.formats.test_prefill import around_reasoning, continuing, each_reasoner
from tests.replies import chat_chunks, chat_reply, error_reply
from tests.unit.toys import decoded

ENDLESS = "x" * 3000


async def cut_short(model, turn, tools=None, **fields):
    """Has the model reason without end, and then write the rest of the turn. Returns the reply."""
    begun, rest = around_reasoning(model, turn, tools)
    fields = {"messages": [QUESTION], "reasoning_effort": "high", "tools": tools} | fields
    fields["temperature"] = 0  # A reply that is rejected is then not sampled again.
    backend = model.api.backend
    backend.requests.clear()
    backend.replies = [begun + ENDLESS, ""]
    await model.api.chat(**fields)
    first, second = backend.requests
    assert second.prompt[: len(first.prompt)] == first.prompt
    closing = decoded(backend.vocabulary, second.prompt).rpartition("x")[2].strip()
    assert closing
    assert rest.lstrip().startswith(closing)
    backend.requests.clear()
    backend.replies[1] = rest.lstrip().removeprefix(closing)
    return await model.api.chat(**fields)


@pytest.mark.parametrize("markers", ["special", "text"])
@each_reasoner
async def test_reasoning_ends_at_the_budget_and_the_answer_follows(family, markers):
    model = Model(source_of(family.name), markers)
    reply = chat_reply(await cut_short(model, Turn("Cold."), thinking_token_budget=20))
    (choice,), (first, second) = reply.choices, model.api.backend.requests
    assert (choice.message.content.strip(), choice.finish_reason) == ("Cold.", "stop")
    assert choice.message.reasoning in ("x" * 19, "x" * 20)  # A token may open the reasoning.
    assert reply.usage.completion_tokens_details.reasoning_tokens == 20
    assert reply.usage.prompt_tokens == len(first.prompt)
    assert len(second.prompt) + second.max_tokens == len(first.prompt) + first.max_tokens
    assert model.api.backend.cancelled == 2


@each_reasoner
async def test_a_call_follows_under_a_grammar_that_has_no_more_reasoning(family):
    model = Model(source_of(family.name))
    fields = {"thinking_token_budget": 20, "tool_choice": "required"}
    reply = chat_reply(await cut_short(model, Turn(calls=(OSLO,)), [WEATHER], **fields))
    assert reply.choices[0].message.tool_calls[0].function.name == "get_weather"
    assert model.api.allows(model.api.backend.replies[1])
    assert not model.api.allows(model.writes(Turn("", "More.", (OSLO,)), [WEATHER]))


async def test_the_answer_is_still_constrained_and_verified():
    model, fields = Model(source_of("Qwen3")), {"guided_json": {"type": "integer"}}
    fields |= {"thinking_token_budget": 5}
    assert (
        chat_reply(await cut_short(model, Turn("12"), **fields)).choices[0].message.content == "12"
    )
    assert (model.api.allows("\n\n12"), model.api.allows("\n\nno")) == (True, False)
    error_reply(await cut_short(model, Turn("no"), **fields), 422)


async def test_a_budget_as_large_as_max_tokens_leaves_room_for_the_answer():
    model = Model(source_of("Qwen3"))
    fields = {"thinking_token_budget": 400, "max_tokens": 400, "stream": True}
    chunks = chat_chunks(await cut_short(model, Turn("Cold."), **fields))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Cold."
    assert 90 < model.api.sent.max_tokens <= 100


@pytest.mark.parametrize("markers", ["special", "text"])
@each_reasoner
async def test_a_model_that_ends_its_reasoning_near_the_budget_gets_one_marker(family, markers):
    model = Model(source_of(family.name), markers)
    begun, rest = around_reasoning(model, Turn("Cold."))
    for budget in (6, 7, 9):
        model.api.backend.requests.clear()
        model.api.backend.replies = [f"{begun}xxxx{rest}", "Cold."]
        fields = {"thinking_token_budget": budget, "reasoning_effort": "high"}
        message = chat_reply(await model.api.chat(**fields)).choices[0].message
        assert (message.reasoning.strip(), message.content.strip()) == ("xxxx", "Cold.")


async def test_the_budget_allows_for_the_tokens_of_images():
    api = Model(source_of("Qwen3.5"), context_length=1000).api
    backend, play = api.backend, api.backend._play

    def expanded(deltas, emit):
        deltas[0].prefill = Prefill(600)
        return play(deltas, emit)

    backend.replies, backend._play = [ENDLESS, "Hi"], expanded
    reply = chat_reply(await api.chat(thinking_token_budget=700))
    assert reply.choices[0].message.content == "Hi"
    assert 290 < reply.usage.completion_tokens_details.reasoning_tokens <= 300


async def test_the_markers_tokens_are_reported_with_the_others():
    model = Model(source_of("Qwen3"))
    fields = {"thinking_token_budget": 3, "return_token_ids": True, "logprobs": True}
    reply = (await cut_short(model, Turn("Hi"), **fields)).json()
    ids, logprobs = (reply["choices"][0][name] for name in ("token_ids", "logprobs"))
    assert model.tokenizer.decode(ids) == "<think>\nxxx\n</think>\n\nHi<|im_end|>"
    assert len(ids) == len(logprobs["content"]) == reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("fields", [{}, continuing(content="Well")])
async def test_a_model_that_keeps_starting_to_reason_again_stops_at_max_tokens(fields):
    model = Model(source_of("Ministral 3"))
    model.api.backend.replies = ["[THINK]" + ENDLESS]
    reply = chat_reply(await model.api.chat(thinking_token_budget=5, max_tokens=40, **fields))
    assert model.api.backend.cancelled > 2
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens <= 40


@pytest.mark.parametrize(
    ("name", "budget", "text"),
    [
        ("Qwen3", 50, "<think>Hm</think>Hi"),
        ("Qwen3", -1, f"<think>{ENDLESS}</think>Hi"),
        ("Granite 4", 1, "Hi"),
    ],
    ids=["short reasoning", "no limit", "no reasoning"],
)
async def test_a_budget_that_is_not_spent_changes_nothing(name, budget, text):
    model = Model(source_of(name))
    assert await model.answers(text, thinking_token_budget=budget) == await model.answers(text)
    assert len({(tuple(t.prompt), t.max_tokens) for t in model.api.backend.requests}) == 1


@pytest.mark.parametrize(("name", "tasks"), [("Qwen3", 1), ("MiniMax M2", 2)])
async def test_a_budget_of_nothing_allows_no_reasoning(name, tasks):
    api = Model(source_of(name)).api
    message = chat_reply(await api.chat(thinking_token_budget=0)).choices[0].message
    assert (message.content, message.model_extra, len(api.backend.requests)) == ("Hello", {}, tasks)
    assert api.prompt.rstrip().endswith("</think>")


async def test_a_backend_that_takes_only_text_refuses_a_budget():
    api = Model(source_of("Qwen3"), "ordinary", text_input=TextInput(False)).api
    error = error_reply(await api.chat(thinking_token_budget=5), 400)
    assert error.param == "thinking_token_budget"
