"""An agent's next prompt begins with its last one, so that the engine's prefix cache has it."""

import os
from itertools import pairwise

import pytest

from tests.formats.families import source_of
from tests.formats.reference import LIMA, OSLO, QUESTION, Model, Turn
from tests.formats.test_families import TOOLS, each_family, model_of
from tests.formats.test_prompts import SYSTEM
from tests.replies import chat_reply

# Their templates put the tools or the system message before the user's last message.
MOVING = {"Mistral Nemo", "Mistral Small 3.2"}
HEADER = 50  # A template may write a turn's header differently once the turn is history.


async def prompts_of(model, items, **fields):
    """Returns the prompt that precedes each of the assistant's turns."""
    prompts = []
    for count in (at for at, item in enumerate(items) if isinstance(item, Turn)):
        messages, _ = model.conversation(items[:count])
        chat_reply(await model.api.chat(messages=messages, tools=TOOLS, **fields))
        prompts.append(model.api.prompt)
    return prompts


def assert_each_begins_the_next(prompts):
    for last, following in pairwise(prompts):
        lost = last[len(os.path.commonprefix([last, following])) :]  # noqa: RUF071
        assert len(lost) < HEADER, lost


@pytest.mark.parametrize("role", ["system", "developer"])
@each_family
async def test_a_system_message_after_each_result_stays_where_it_is(family, role):
    items = [SYSTEM, QUESTION]
    for turn in range(4):
        reminder = {"role": role, "content": f"Reminder {turn}. " + "Go on. " * 20}
        items += [Turn("Wait.", calls=(OSLO, LIMA)), reminder]
    prompts = await prompts_of(model_of(family), items)
    before, _, after = prompts[-1].partition("Reminder 1.")
    assert (before.count("-3 C"), after.count("-3 C")) == (4, 2)
    if family.name not in MOVING:
        assert_each_begins_the_next(prompts)


@each_family
async def test_a_tool_loop_only_adds_to_its_prompt(family):
    items = [SYSTEM, QUESTION, *[Turn("Wait. " * 20, "Hm. " * 20, (OSLO,))] * 4]
    assert_each_begins_the_next(await prompts_of(model_of(family), items, reasoning_effort="high"))


@pytest.mark.parametrize(("name", "keeps_tools"), [("Granite 4", True), ("Llama 3.3", False)])
async def test_forbidding_calls_keeps_the_tools_if_a_grammar_can_prevent_a_call(name, keeps_tools):
    model, items = Model(source_of(name)), [QUESTION, Turn(calls=(OSLO,)), Turn("Cold.")]
    allowed = (await prompts_of(model, items))[-1]
    assert (allowed == (await prompts_of(model, items, tool_choice="none"))[-1]) == keeps_tools
    assert model.api.allows(model.writes(Turn(calls=(OSLO,)), TOOLS)) != keeps_tools
