"""Tests where a model's formats come from, what the flags change, and what is announced."""

import msgspec
import pytest

from llmserve.errors import UsageError
from llmserve.routing.text_model import PromptOptions
from tests.formats import corpus
from tests.formats.families import SMOLLM3, source_of
from tests.formats.reference import LIMA, OSLO, QUESTION, WEATHER, Model, Turn
from tests.replies import chat_reply, error_reply
from tests.unit.conftest import Api
from tests.unit.toys import hermes

NO_TOOLS = "trl/smollm2"
CALL = hermes(("get_weather", '{"city": "Lima"}'))


def card_with(name, **tokenizer_fields):
    card = corpus.card_for(corpus.template(name))
    tokenizer = msgspec.structs.replace(card.tokenizer, **tokenizer_fields)
    return msgspec.structs.replace(card, tokenizer=tokenizer)


async def test_the_models_route_says_which_formats_and_how_they_were_found():
    assert await Model(source_of("Qwen3.5")).formats() == {
        "tool_calls": {
            "format": "native",
            "found_in": "rendered turns",
            "starts_with": "<tool_call>\n<function=${name}>",
            "arguments": "tagged",
            "warning": None,
        },
        "reasoning": {
            "found_in": "rendered turns",
            "starts_with": "<think>",
            "ends_with": "</think>",
        },
    }


async def test_a_template_with_no_place_for_tools_gets_the_generic_format_whatever_it_mentions():
    model = Model(corpus.template(NO_TOOLS) + "{# [TOOL_CALLS] <tool_call><function= <think> #}")
    calls, reasoning = (await model.formats()).values()
    assert (calls["format"], calls["warning"], reasoning) == ("generic", None, None)
    assert await model.answers(CALL, tools=[WEATHER]) == Turn(calls=(LIMA,))
    assert "get_weather" in model.api.prompt


async def test_a_template_that_fails_the_proof_is_announced_and_its_own_calls_are_errors():
    # This one loses the end of each string.
    source = source_of("Mistral Nemo").replace(
        "tool_call.function|tojson", "(tool_call.function|tojson).replace('true', 'tr')"
    )
    model = Model(source)
    calls = (await model.formats())["tool_calls"]
    assert calls["format"] == "generic"
    assert calls["warning"].endswith(
        "a turn with one call does not parse back to what was rendered"
    )
    assert await model.answers(CALL, tools=[WEATHER]) == Turn(calls=(LIMA,))
    model.api.backend.replies = ["Let me see. " + model.writes(Turn(calls=(OSLO,)), [WEATHER])]
    assert "'[TOOL_CALLS]'" in error_reply(await model.api.chat(tools=[WEATHER]), 422).message


async def test_a_format_can_come_from_the_prompts_instructions():
    model = Model(corpus.template(SMOLLM3.template))
    assert (await model.formats())["tool_calls"]["found_in"] == "the prompt's instructions"
    reply = await model.answers(f"<think>\nHm.\n</think>\n{CALL}", tools=[WEATHER])
    assert reply == Turn("", "Hm.", (LIMA,))
    assert model.api.prompt == model.render([QUESTION], [WEATHER], add_generation_prompt=True)


async def test_a_format_can_come_from_the_response_template():
    fields = {"tool_calls": {"open": "<go>", "close": "</go>", "content": "json"}}
    api = Api(card_with(SMOLLM3.template, response_template={"fields": fields}))
    api.backend.replies = [CALL.replace("tool_call", "go")]
    assert chat_reply(await api.chat(tools=[WEATHER])).choices[0].finish_reason == "tool_calls"


async def test_a_template_named_tool_use_serves_the_requests_that_have_tools():
    tool_use = corpus.template("llama.cpp/NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    api = Api(card_with(NO_TOOLS, tool_use_template=tool_use))
    for tools, word in [(None, "SmolLM"), ([WEATHER], "function calling AI model")]:
        chat_reply(await api.chat(tools=tools))
        assert word in api.prompt


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", CALL),
        ("generic", CALL),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Lima"}}'),
        ("llama3_json", '{"name": "get_weather", "parameters": {"city": "Lima"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Lima"}}]'),
        ("pythonic", "[get_weather(city='Lima')]"),
    ],
)
@pytest.mark.parametrize("template", [NO_TOOLS, "llama.cpp/GLM-4.6"])
async def test_a_flag_can_name_a_format_that_the_template_does_not_show(template, parser, text):
    model = Model(corpus.template(template), options=PromptOptions(parser))
    assert await model.answers(text, tools=[WEATHER]) == Turn(calls=(LIMA,))
    assert model.api.allows(text)


@pytest.mark.parametrize(
    ("name", "parsers"),
    [
        ("Qwen3.5", ("qwen3_coder", "qwen3")),
        ("gpt-oss", ("openai", "openai_gptoss")),
        ("GLM 4.7", ("glm47", "glm45")),
        ("Ministral 3", ("mistral", "auto")),
    ],
)
async def test_vllms_names_give_the_format_that_the_template_shows(name, parsers):
    named = Model(source_of(name), options=PromptOptions(*parsers))
    assert await named.formats() == await Model(source_of(name)).formats()


@pytest.mark.parametrize("parsers", [("glm47", "auto"), ("auto", "gemma4")])
def test_vllms_names_are_refused_for_a_template_that_shows_no_such_thing(parsers):
    with pytest.raises(UsageError, match="--chat-template"):
        Model(corpus.template(NO_TOOLS), options=PromptOptions(*parsers))


@pytest.mark.parametrize(
    ("template", "parser", "text", "expected"),
    [
        (NO_TOOLS, "think", "<think>Hm</think>Yes", Turn("Yes", "Hm")),
        (NO_TOOLS, "deepseek_r1", "<think>Hm</think>Yes", Turn("Yes", "Hm")),
        (NO_TOOLS, "mistral", "[THINK]Hm[/THINK]Yes", Turn("Yes", "Hm")),
        ("trl/qwen3", "none", "<think>Hm</think>Yes", Turn("<think>Hm</think>Yes")),
    ],
)
async def test_the_reasoning_parser_flag(template, parser, text, expected):
    model = Model(corpus.template(template), "ordinary", PromptOptions("auto", parser))
    assert await model.answers(text) == expected
