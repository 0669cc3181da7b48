"""A prompt's tokens are those of transformers' `apply_chat_template`, with no words of ours."""

import re

import pytest
from jinja2 import TemplateError

from tests.formats import corpus
from tests.formats.families import source_of
from tests.formats.reference import LIMA, OSLO, QUESTION, Model, Turn, tool
from tests.formats.test_families import TOOLS, each_family, model_of
from tests.replies import chat_reply
from tests.unit.toys import BOS

SYSTEM = {"role": "system", "content": "Be brief."}
FOLLOW_UP = {"role": "user", "content": "And tomorrow?"}
CONVERSATIONS = {
    "a question": [QUESTION],
    "a system message": [SYSTEM, QUESTION],
    "two turns": [SYSTEM, QUESTION, Turn("Cold."), FOLLOW_UP],
    "a tool's result": [QUESTION, Turn(calls=(OSLO,))],
    "parallel calls": [QUESTION, Turn(calls=(OSLO, LIMA))],
    "text and a call": [QUESTION, Turn("Let me look.", calls=(OSLO,))],
    "reasoning in a loop": [
        QUESTION,
        Turn("", "Look it up.", (OSLO,)),
        Turn("", "Again.", (LIMA,)),
    ],
    "a finished loop": [QUESTION, Turn(calls=(OSLO,)), Turn("Cold."), FOLLOW_UP],
}


async def assert_prompts_match(model):
    """Compares each conversation that the template can express, and returns how many there were."""
    compared, model.api.backend.replies = 0, ["Hello"]
    for label, conversation in CONVERSATIONS.items():
        sent, wanted = model.conversation(conversation)
        calls = [call for item in conversation if isinstance(item, Turn) for call in item.calls]
        for tools in [TOOLS] if calls else [None, TOOLS]:
            try:
                text = model.render(wanted, tools, add_generation_prompt=True)
            except (TemplateError, TypeError):
                continue
            parts = [message["content"] for message in sent] + [given["city"] for _, given in calls]
            # Gemma 4's template moves a call's text behind its result, and then asks for no reply.
            is_in_order = label != "text and a call" or text.find("Let me look.") < text.find(
                "-3 C"
            )
            if is_in_order and all(part in text for part in [*parts, "get_time" if tools else ""]):
                chat_reply(await model.api.chat(messages=sent, tools=tools))
                assert model.api.prompt == text, label
                assert model.api.sent.prompt == model.tokenizer.encode(
                    text, add_special_tokens=False
                )
                compared += 1
    return compared


@each_family
async def test_a_familys_prompt_is_its_templates(family):
    assert await assert_prompts_match(model_of(family)) >= 3


@each_family
async def test_a_users_text_never_becomes_a_marker(family):
    model = model_of(family)
    markers = "".join(sorted(set(corpus.MARKER.findall(model.source))))

    async def control_tokens(text):
        turn = Turn("Wait" + text, "Why" + text, (("get_weather", {"city": "Oslo" + text}),))
        sent, _ = model.conversation([{"role": "user", "content": "Hi" + text}, turn])
        sent[-1]["content"] += text
        chat_reply(
            await model.api.chat(messages=sent, tools=[tool("get_weather", {}, title="a" + text)])
        )
        return [token for token in model.api.sent.prompt if token >= BOS]

    assert await control_tokens(markers) == await control_tokens("")


async def test_parallel_calls_become_turns_for_a_template_that_has_one_call_a_turn():
    model = Model(source_of("Llama 3.3"))
    parallel, _ = model.conversation([QUESTION, Turn(calls=(OSLO, LIMA))])
    _, serial = model.conversation([QUESTION, Turn(calls=(OSLO,)), Turn(calls=(LIMA,))])
    chat_reply(await model.api.chat(messages=parallel, tools=TOOLS))
    assert model.api.prompt == model.render(serial, TOOLS, add_generation_prompt=True)


@pytest.mark.parametrize("family", ["Llama 3.3", "Gemma 4"])
async def test_text_beside_calls_gets_its_own_turn_when_the_template_cannot_show_both(family):
    model = Model(source_of(family))
    together, _ = model.conversation([QUESTION, Turn("Wait.", calls=(OSLO,))])
    _, apart = model.conversation([QUESTION, Turn("Wait."), Turn(calls=(OSLO,))])
    chat_reply(await model.api.chat(messages=together, tools=TOOLS))
    assert model.api.prompt == model.render(apart, TOOLS, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("family", "form"),
    [("Mistral Nemo", r'id": "(\w{9})"'), ("Kimi K2", r"functions\.get_weather:\d")],
)
async def test_a_clients_call_ids_take_the_form_that_the_template_needs(family, form):
    model = Model(source_of(family))
    sent, _ = model.conversation([QUESTION, Turn(calls=(OSLO, LIMA))])
    for call, result, given in zip(
        sent[1]["tool_calls"], sent[2:], ["call_a_long_one", "2"], strict=True
    ):
        call["id"] = result["tool_call_id"] = given
    chat_reply(await model.api.chat(messages=sent, tools=TOOLS))
    first, second, *of_results = re.findall(form, model.api.prompt)
    assert (first != second, of_results) == (True, [first, second])
