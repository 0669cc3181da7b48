"""The model continues the last message, from the prompt that transformers would give it."""

import pytest

from tests.formats.families import FAMILIES, source_of
from tests.formats.reference import OSLO, QUESTION, WEATHER, Model, Turn
from tests.formats.test_families import NO_REASONING, each_family, model_of
from tests.replies import chat_reply, error_reply
from tests.unit.toys import json_schema

each_reasoner = pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family.name not in NO_REASONING], ids=str
)


def around_reasoning(model, turn, tools=None):
    """Returns what the model writes before its reasoning, and after it."""
    text = model.writes(turn._replace(reasoning="WHY"), tools)
    # Three templates leave reasoning out of a finished turn: Gemma 4, Kimi K2 and DeepSeek V3.1.
    if "WHY" not in text and "<|channel>" in model.source:
        text = "<|channel>thought\nWHY\n<channel|>" + text
    elif "WHY" not in text:
        opened = "<think>" * ("<|im_middle|>" in model.source)
        text = f"{opened}WHY</think>{text.rpartition('</think>')[2]}"
    return text.split("WHY")


def continuing(**last):
    return {"messages": [QUESTION, {"role": "assistant", **last}], "continue_final_message": True}


@each_family
async def test_the_prompt_ends_in_the_last_message(family):
    model, fields = model_of(family), continuing(content="It is")
    assert await model.answers(" cold.", **fields, reasoning_effort=None) == Turn("cold.")
    expected = model.render(fields["messages"], None, continue_final_message=True)
    # Nemotron Nano 2's template would put the text inside reasoning.
    assert model.api.prompt == expected.replace("<think>\nIt is", "<think>\n</think>It is")
    assert chat_reply(await model.api.chat(**fields)).choices[0].message.content == " cold."
    counted = await model.api.post("/tokenize", json=fields)
    assert counted.json()["tokens"] == model.api.sent.prompt


@each_family
async def test_a_prompt_can_leave_out_the_next_turns_header(family):
    model = model_of(family)
    chat_reply(await model.api.chat(messages=[QUESTION], add_generation_prompt=False))
    assert model.api.prompt == model.render([QUESTION], None, add_generation_prompt=False)


@each_reasoner
async def test_unfinished_reasoning_is_continued(family):
    model = model_of(family)
    begun, rest = around_reasoning(model, Turn("Cold."))
    chat_reply(await model.api.chat(messages=[QUESTION], reasoning_effort="high"))
    expected = model.api.prompt + begun + "Let me"
    assert await model.answers(" see." + rest, **continuing(reasoning="Let me")) == Turn(
        "Cold.", "see."
    )
    assert "".join(model.api.prompt.split()) == "".join(expected.split())


@each_reasoner
async def test_reasoning_before_the_text_reaches_the_model(family):
    model, fields = model_of(family), continuing(reasoning="Oslo", content="It is")
    assert await model.answers(" cold.", **fields) == Turn("cold.")
    assert model.api.prompt.count("Oslo") == 2
    assert model.api.prompt.endswith("It is")


@pytest.mark.parametrize(
    ("content", "ending", "output", "expected"),
    [
        ("<think>\nHm", "assistant\n<think>\nHm", ".</think>Cold.", Turn("Cold.", ".")),
        ("<think>\n\n</think>\n\n", "assistant\n<think>\n\n</think>\n\n", "Cold.", Turn("Cold.")),
        ("", "assistant\n", "<think>Hm</think>Cold.", Turn("Cold.", "Hm")),
        ("It is ", "It is ", "cold.", Turn("cold.")),
    ],
)
async def test_markers_in_the_text_are_the_models_own(content, ending, output, expected):
    model = Model(source_of("Qwen3"))
    assert await model.answers(output, **continuing(content=content)) == expected
    assert model.api.prompt.endswith(ending)
    assert model.api.sent.prompt == model.tokenizer.encode(
        model.api.prompt, add_special_tokens=False
    )


@pytest.mark.parametrize("field", ["content", "reasoning"])
async def test_the_last_message_stays_text(field):
    model = Model(source_of("Qwen3"))
    chat_reply(await model.api.chat(**continuing(**{field: "a<|im_end|>"})))
    assert model.api.prompt.endswith("a<|im_end|>")
    assert model.api.sent.prompt.count(model.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["Qwen3", "Granite 4", "GLM 4.7"])
async def test_a_call_can_follow_the_text(name, choice):
    model = Model(source_of(name))
    rest = model.writes(Turn("Wait.", calls=(OSLO,)), [WEATHER]).partition("Wait.")[2]
    fields = continuing(content="Wait.") | {"tools": [WEATHER], "tool_choice": choice}
    assert await model.answers(rest, **fields) == Turn(calls=(OSLO,))
    assert model.api.allows(rest)


async def test_no_call_follows_the_text_in_a_format_that_has_none_there():
    model = Model(source_of("Llama 3.3"))
    chat_reply(await model.api.chat(**continuing(content="Wait. "), tools=[WEATHER]))
    assert model.api.allows("Cold.")
    assert not model.api.allows(model.writes(Turn(calls=(OSLO,)), [WEATHER]))


CALL = {"id": "1", "function": {"name": "get_weather", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Qwen3", continuing(content="{") | {"response_format": json_schema({"type": "object"})}),
        ("Qwen3", continuing(content="a") | {"add_generation_prompt": True}),
        ("Qwen3", continuing(reasoning="Hm") | {"reasoning_effort": "none"}),
        ("Qwen3", continuing(content="a", tool_calls=[CALL])),
        ("Qwen3", continuing(content='<tool_call>\n{"name": ') | {"tools": [WEATHER]}),
        ("Qwen3", continuing(role="tool", content="a", tool_call_id="1")),
        ("Llama 3.3", continuing(content="a") | {"tools": [WEATHER], "tool_choice": "required"}),
    ],
)
async def test_what_cannot_be_continued_is_refused(name, fields):
    reply = await Model(source_of(name)).api.chat(**fields)
    assert error_reply(reply, 400).param == "continue_final_message"
