"""Every template that could be found is read rightly, or else announced as generic."""

import pytest
from jinja2 import TemplateError

from tests.formats import corpus
from tests.formats.reference import LIMA, OSLO, QUESTION, WEATHER, Model, Turn
from tests.formats.test_prompts import assert_prompts_match

TURNS = [
    Turn("It is cold.", "Let me think."),
    Turn("", "Let me look.", (OSLO,)),
    Turn("", "Both.", (OSLO, LIMA)),
]


def written(model, turn):
    """Returns None if the template refuses the turn, or leaves one of its calls out."""
    try:
        text = model.writes(turn, [WEATHER])
    except (TemplateError, TypeError):
        return None
    return text if all(arguments["city"] in text for _, arguments in turn.calls) else None


def has_tools(model):
    try:
        is_shown = "get_weather" in model.render([QUESTION], [WEATHER])
    except (TemplateError, TypeError):
        is_shown = False
    return is_shown or bool(written(model, Turn(calls=(OSLO,))))


async def check_native(model, reasons):
    for turn in TURNS:
        turn = turn if reasons else turn._replace(reasoning="")
        if text := written(model, turn):
            expected = turn._replace(reasoning=turn.reasoning if turn.reasoning in text else "")
            assert await model.answers(text, tools=[WEATHER]) == expected
            assert model.api.allows(text)


async def check_generic(model):
    """The model's own way of calling is read as a call or is an error, but is never text."""
    if not (text := written(model, Turn(calls=(OSLO,)))):
        return
    model.api.backend.replies = [text]
    reply = await model.api.chat(tools=[WEATHER], reasoning_effort="high")
    assert reply.status_code == 422 or reply.json()["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("change", [str, corpus.with_other_markers], ids=["as is", "renamed"])
async def test_nine_in_ten_templates_with_tools_are_native_and_none_is_silently_wrong(change):
    native, generic = [], []
    sources = {change(corpus.template(name)): name for name in corpus.names()}
    for source, name in sources.items():
        if change is not str and source == corpus.template(name):
            continue
        model = Model(source)
        calls, reasoning = (await model.formats()).values()
        try:
            if calls["format"] == "native":
                native.append(name)
                await check_native(model, bool(reasoning))
                if change is str and calls["found_in"] == "rendered turns":
                    await assert_prompts_match(model)
            elif has_tools(model):
                generic.append(name)
                assert calls["warning"]
                await check_generic(model)
        except AssertionError as error:
            error.add_note(f"The template is {name}.")
            raise
    print(f"{len(native)} templates are native. These have tools, but are generic: {generic}")
    assert len(native) >= 9 * len(generic)
    assert len(native) > 60
