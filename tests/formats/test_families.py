"""Replays what each family's real template says that its model writes."""

from functools import cache

import pytest

from tests.formats import corpus
from tests.formats.families import FAMILIES, PAGE, page_with_table, source_of
from tests.formats.reference import CLOCK, LIMA, OSLO, QUESTION, WEATHER, Model, Turn
from tests.replies import error_reply
from tests.unit.toys import json_schema

TOOLS = [WEATHER, CLOCK]
WHY = "They want the forecast.\n\nI can look it up."
NO_REASONING = {
    *("Granite 4", "Kimi K2", "Llama 3.3", "Llama 4"),
    *("Mistral Nemo", "Mistral Small 3.2", "Qwen3-Coder"),
}
ONE_CALL_A_TURN = {"gpt-oss", "Llama 3.3"}
each_family = pytest.mark.parametrize("family", FAMILIES, ids=str)


@cache
def _loaded(family, markers):
    return Model(corpus.template(family.template), markers)


def model_of(family, markers="special"):
    model = _loaded(family, markers)
    model.api.backend.replies = ["Hello"]
    return model


async def assert_round_trip(model, turn, **fields):
    text = model.writes(turn, TOOLS)
    expected = turn._replace(reasoning=turn.reasoning if turn.reasoning in text else "")
    assert await model.answers(text, tools=TOOLS, **fields) == expected
    assert model.api.allows(text)


async def assert_turns_round_trip(model, family):
    formats = await model.formats()
    assert (formats["tool_calls"]["format"], formats["tool_calls"]["warning"]) == ("native", None)
    assert bool(formats["reasoning"]) == (family.name not in NO_REASONING)
    why = WHY if formats["reasoning"] else ""
    await assert_round_trip(model, Turn("It is <b>cold</b>, {-3}.", why))
    await assert_round_trip(model, Turn("", why, (OSLO,)))
    await assert_round_trip(model, Turn(calls=(("get_time", {}),)))
    if family.name not in ONE_CALL_A_TURN:
        await assert_round_trip(model, Turn(calls=(OSLO, LIMA)))


@each_family
@pytest.mark.parametrize("markers", ["special", "ordinary", "text"])
async def test_a_family_works_with_no_flag(family, markers):
    model = model_of(family, markers)
    if (family.name, markers) == ("DeepSeek V3.1", "text"):
        # With no place for tools and no tokens for calls, nothing shows that it was taught them.
        assert (await model.formats())["tool_calls"]["format"] == "generic"
    else:
        await assert_turns_round_trip(model, family)


@each_family
async def test_a_fine_tune_with_other_markers_works_too(family):
    renamed = Model(corpus.with_other_markers(corpus.template(family.template)))
    await assert_turns_round_trip(renamed, family)


@each_family
async def test_tool_choice_is_enforced_and_verified(family):
    model = model_of(family)
    turns = {
        "text": Turn("Cold."),
        "one": Turn(calls=(OSLO,)),
        "other": Turn(calls=(("get_time", {}),)),
        "wrong": Turn(calls=(("get_weather", {"city": "Oslo", "days": "many"}),)),
        "incomplete": Turn(calls=(("get_weather", {"days": 2}),)),
        "unknown": Turn(calls=(("get_news", {}),)),
    }
    if family.name not in ONE_CALL_A_TURN:
        turns["two"] = Turn(calls=(OSLO, LIMA))
    named = {"type": "function", "function": {"name": "get_weather"}}
    for fields, allowed in [
        ({"tool_choice": "required"}, {"one", "two", "other"}),
        ({"tool_choice": named}, {"one"}),
        ({"parallel_tool_calls": False}, {"text", "one", "other"}),
    ]:
        for name, turn in turns.items():
            if name == "unknown" and family.name.startswith("Llama") and "text" in allowed:
                continue  # With no marker before it, this is text that looks like a call.
            model.api.backend.replies = [text := model.writes(turn, TOOLS)]
            reply = await model.api.chat(tools=TOOLS, reasoning_effort="high", **fields)
            expected = (True, 200) if name in allowed else (False, 422)
            assert (model.api.allows(text), reply.status_code) == expected, (fields, name)


@each_family
async def test_a_response_format_applies_after_the_reasoning(family):
    model = model_of(family)
    why = "" if family.name in NO_REASONING else "Is it {-3}?"
    schema = json_schema({"properties": {"degrees": {"type": "integer"}}, "required": ["degrees"]})
    for tools in (None, TOOLS):
        text = model.writes(Turn('{"degrees": -3}', why), tools).rstrip()
        reply = await model.answers(text, tools=tools, response_format=schema)
        assert reply == Turn('{"degrees": -3}', why if why in text else "")
        assert model.api.allows(text)
        model.api.backend.replies = [wrong := text.replace("-3}", '"cold"}')]
        error_reply(await model.api.chat(tools=tools, response_format=schema), 422)
        assert not model.api.allows(wrong)


@each_family
async def test_calls_are_parsed_and_verified_on_a_backend_that_takes_no_grammar(family):
    features = model_of(family).card.features - {"grammar"}
    model = Model(corpus.template(family.template), features=features)
    turn = Turn(calls=(OSLO,))
    assert await model.answers(model.writes(turn, TOOLS), tools=TOOLS) == turn
    assert (model.api.sent.grammar, model.api.sent.guide) == (None, None)
    model.api.backend.replies = [model.writes(Turn(calls=(("get_weather", {"days": 2}),)), TOOLS)]
    error = error_reply(await model.api.chat(tools=TOOLS, reasoning_effort="high"), 422)
    assert error.param == "tools[0].function.parameters"


@each_family
@pytest.mark.parametrize("markers", ["special", "ordinary"])
async def test_a_call_is_prevented_or_is_an_error_when_the_tool_choice_is_none(family, markers):
    model = model_of(family, markers)
    messages, _ = model.conversation([QUESTION, Turn(calls=(OSLO,))])
    fields = {"messages": messages, "tools": TOOLS, "tool_choice": "none"}
    why = "" if family.name in NO_REASONING else WHY
    answer, call = (
        model.writes(turn, TOOLS) for turn in (Turn("Cold.", why), Turn("", why, (LIMA,)))
    )
    assert (await model.answers(answer, **fields)).content == "Cold."
    if not family.name.startswith("Llama"):  # Its calls have no marker, and so are plain text here.
        model.api.backend.replies = [call]
        error_reply(await model.api.chat(**fields, reasoning_effort="high"), 422)
        assert not model.api.allows(call)
    assert model.api.allows(answer)


async def test_a_call_that_lacks_its_outer_tag_is_still_a_call():
    model = Model(source_of("Qwen3-Coder"))
    text = "I'll check.\n<function=get_time>\n</function>\n</tool_call>"
    assert await model.answers(text, tools=TOOLS) == Turn("I'll check.", "", (("get_time", {}),))
    assert model.api.allows(text)


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text() == page_with_table(), "Run python -m tests.formats.families."
