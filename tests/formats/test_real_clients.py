"""Sends what real clients send to each family's real template and grammar."""

import pytest

from tests.formats.reference import LIMA, OSLO, QUESTION, Turn, tool
from tests.formats.test_families import TOOLS, each_family, model_of
from tests.replies import chat_reply, error_reply
from tests.unit.client_schemas import DECIMAL, EMAIL, FAULTY_PROPERTIES, FAULTY_ROOTS, INT64


async def prompt_of(model, messages, tools=TOOLS):
    chat_reply(await model.api.chat(messages=messages, tools=tools, reasoning_effort="high"))
    return model.api.prompt


@each_family
async def test_results_in_another_order_give_the_same_prompt(family):
    model = model_of(family)
    (*start, oslo, lima), _ = model.conversation([QUESTION, Turn(calls=(OSLO, LIMA))])
    lima["content"] = "24 C"
    ordered = await prompt_of(model, [*start, oslo, lima])
    assert ordered.index("-3 C") < ordered.index("24 C")
    assert await prompt_of(model, [*start, lima, oslo]) == ordered


@each_family
async def test_thinking_blocks_reach_the_template_as_reasoning_does(family):
    model = model_of(family)
    sent, _ = model.conversation([QUESTION, Turn("", "Look it up.", (OSLO,))])
    wanted = await prompt_of(model, sent)
    sent[1]["thinking_blocks"] = [
        {"type": "thinking", "thinking": sent[1].pop("reasoning_content")}
    ]
    assert await prompt_of(model, sent) == wanted


@each_family
@pytest.mark.parametrize("strict", [False, True])
async def test_an_awkward_keyword_relaxes_only_itself(family, strict):
    model = model_of(family)
    stars = {"type": "integer", "minimum": 1, "maximum": 5}
    properties = {"count": INT64, "email": EMAIL, "price": DECIMAL, "stars": stars}
    tools = [tool("rate", properties, properties)]
    tools[0]["function"]["strict"] = strict
    good = {"count": -(2**63), "email": "a@b.co", "price": "1.50", "stars": 5}

    def written(**changes):
        return model.writes(Turn(calls=(("rate", good | changes),)), tools)

    assert (await model.answers(written(), tools=tools)).calls == (("rate", good),)
    assert model.api.allows(written())
    for change in ({"count": 2**63}, {"email": "a"}, {"price": "cheap"}, {"stars": 6}):
        model.api.backend.replies = [text := written(**change)]
        error_reply(await model.api.chat(tools=tools, reasoning_effort="high"), 422)
        # Escapes in a Python string hide its value from the grammar, so patterns are only verified.
        is_hidden = family.name == "Llama 4" and change.keys() <= {"email", "price"}
        assert model.api.allows(text) == is_hidden, change


@each_family
async def test_a_faulty_tool_fails_neither_the_template_nor_the_grammar(family):
    model = model_of(family)
    call = model.writes(Turn(calls=(OSLO,)), TOOLS)
    schemas = [{"type": "object", "properties": {"a": node}} for node in FAULTY_PROPERTIES]
    for schema in [*schemas, *FAULTY_ROOTS]:
        faulty = {"type": "function", "function": {"name": "faulty", "parameters": schema}}
        model.api.backend.replies = [call]
        response = await model.api.chat(tools=[*TOOLS, faulty], reasoning_effort="high")
        assert response.status_code == 200, (schema, response.text)
        assert model.api.allows(call), schema
