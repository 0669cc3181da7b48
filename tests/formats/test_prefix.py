"""An agent's next prompt begins with its last one, so that the engine's prefix cache has it."""

import os
from itertools import pairwise

import pytest

from llmserve.routing.text_model import PromptOptions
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


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5", "MiniMax M2", "DeepSeek V3.2"])
async def test_one_late_system_message_does_not_erase_a_loops_reasoning(name):
    loop = [Turn("", "Hm. " * 20, (OSLO,))] * 3
    items = [SYSTEM, QUESTION, *loop, {"role": "system", "content": "Hurry."}, *loop]
    prompts = await prompts_of(Model(source_of(name)), items, reasoning_effort="high")
    assert "Hurry." in prompts[-1]
    assert_each_begins_the_next(prompts)


@pytest.mark.parametrize(
    ("name", "excludes", "keeps_tools"),
    [("Granite 4", False, True), ("Granite 4", True, False), ("Llama 3.3", False, False)],
)
async def test_forbidding_calls_keeps_the_tools_if_a_grammar_can_prevent_a_call(
    name, excludes, keeps_tools
):
    options = PromptOptions(exclude_tools_when_tool_choice_none=excludes)
    model = Model(source_of(name), options=options)
    items = [QUESTION, Turn(calls=(OSLO,)), Turn("Cold.")]
    allowed = (await prompts_of(model, items))[-1]
    assert (allowed == (await prompts_of(model, items, tool_choice="none"))[-1]) == keeps_tools
    assert model.api.allows(model.writes(Turn(calls=(OSLO,)), TOOLS)) == (name == "Llama 3.3")
