"""Reasoning is split from the answer, switched by `reasoning_effort`, and kept in a tool loop."""

import pytest

from tests.formats import corpus
from tests.formats.families import FAMILIES, source_of
from tests.formats.reference import OSLO, QUESTION, WEATHER, Model, Turn
from tests.formats.test_families import NO_REASONING, model_of
from tests.replies import chat_reply, error_reply
from tests.unit.conftest import Api

# Their templates show no earlier reasoning, even in a tool loop.
FORGETFUL = {"DeepSeek V3.1", "Nemotron Nano 2"}


@pytest.mark.parametrize(
    ("template", "effort", "variables"),
    [
        ("trl/qwen3", "none", {"enable_thinking": False}),
        ("llama.cpp/google-gemma-4-31B-it", "low", {"enable_thinking": True}),
        ("llama.cpp/deepseek-ai-DeepSeek-V3.1", "high", {"thinking": True}),
        ("llama.cpp/MiniMax-M3", "none", {"thinking_mode": "disabled"}),
        ("llama.cpp/openai-gpt-oss-120b", "low", {"reasoning_effort": "low"}),
        ("llama.cpp/openai-gpt-oss-120b", "xhigh", {"reasoning_effort": "high"}),
        ("HuggingFaceTB/SmolLM3-3B", "none", {"enable_thinking": False}),
    ],
)
async def test_an_effort_sets_whatever_the_template_has(template, effort, variables):
    model = Model(corpus.template(template))
    chat_reply(await model.api.chat(messages=[QUESTION], reasoning_effort=effort))
    expected, default = (
        model.render([QUESTION], None, add_generation_prompt=True, **each)
        for each in (variables, {})
    )
    assert model.api.prompt == expected != default


async def test_an_effort_sets_a_budget():
    model = Model(corpus.template("trl/qwen3") + "{{ thinking_budget }}")
    chat_reply(await model.api.chat(reasoning_effort="low"))
    assert model.api.prompt.endswith("1024")


@pytest.mark.parametrize("name", sorted(NO_REASONING))
async def test_an_effort_is_inert_on_a_model_that_does_not_reason(name):
    api = Model(source_of(name)).api
    for fields in ({}, {"reasoning_effort": "high"}, {"reasoning_effort": "none"}):
        chat_reply(await api.chat(**fields))
    assert len({tuple(request.prompt) for request in api.backend.requests}) == 1


@pytest.mark.parametrize("name", ["gpt-oss", "MiniMax M2"])
async def test_no_effort_is_refused_by_a_model_that_always_reasons(name):
    reply = await Model(source_of(name)).api.chat(reasoning_effort="none")
    assert error_reply(reply, 400).param == "reasoning_effort"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if f.name not in NO_REASONING | FORGETFUL], ids=str
)
async def test_reasoning_in_a_tool_loop_reaches_the_template(family, key):
    model = model_of(family)
    sent, _ = model.conversation([QUESTION, Turn("", "Look it up.", (OSLO,))], key)
    chat_reply(await model.api.chat(messages=sent, tools=[WEATHER], reasoning_effort="high"))
    assert "Look it up." in model.api.prompt


async def test_reasoning_that_a_client_left_in_the_content_is_found():
    model = Model(source_of("Qwen3"))
    sent, wanted = model.conversation([QUESTION, Turn("", "Hm.", (OSLO,))])
    sent[1] |= {"content": "<think>\nHm.\n</think>\n\n", "reasoning_content": None}
    chat_reply(await model.api.chat(messages=sent, tools=[WEATHER]))
    text = model.render(wanted, [WEATHER], add_generation_prompt=True)
    assert model.api.sent.prompt == model.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("markers", ["special", "ordinary", "text"])
@pytest.mark.parametrize(
    ("name", "fields", "output", "reasoning"),
    [
        ("Qwen3", {}, "<think>Hm {</think>\n1", "Hm {"),
        ("Qwen3", {}, "\n<think>\n\n</think>\n\n1", ""),
        ("Qwen3", {}, "1", ""),
        ("Qwen3.5", {}, "Hm {\n</think>\n\n1", "Hm {"),
        ("Qwen3.5", {"reasoning_effort": "none"}, "1", ""),
        ("Qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "1", ""),
    ],
)
async def test_the_grammar_starts_after_the_reasoning(markers, name, fields, output, reasoning):
    model = Model(source_of(name), markers)
    api, fields = model.api, {"reasoning_effort": None, "guided_json": {"type": "integer"}} | fields
    assert await model.answers(output, **fields) == Turn("1", reasoning)
    assert (api.allows(output), api.allows(output + "x")) == (True, False)
    assert api.allows("a</think>1") == api.prompt.endswith("<think>\n")
    assert "</think>" not in api.prompt or not api.allows("<think>a</think>1")


async def test_reasoning_tokens_are_counted_and_never_exceed_the_completion():
    api = Api(corpus.qwen3("ordinary"))
    api.backend.replies = ["<think>xyz</think>Hi"]
    for limit in range(2, 9):
        usage = chat_reply(await api.chat(max_tokens=limit)).usage
        counted = usage.completion_tokens_details.reasoning_tokens
        assert 0 < counted <= usage.completion_tokens == limit
    assert counted == 5


async def test_template_variables_stay_text():
    model = Model(source_of("gpt-oss"))
    chat_reply(await model.api.chat(chat_template_kwargs={"model_identity": "I am <|call|>."}))
    assert "I am <|call|>." in model.api.prompt
    assert model.tokenizer.convert_tokens_to_ids("<|call|>") not in model.api.sent.prompt


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get_weather <|constrain|>json",
        "<|channel|>analysis to=functions.get_weather",
        " to=functions.get_weather<|channel|>commentary json",
    ],
)
async def test_harmony_has_each_header_that_gpt_oss_writes(header):
    model = Model(source_of("gpt-oss") + "{# <|constrain|> #}")
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    text += header + '<|message|>{"city": "Lima"}'
    end_token = model.tokenizer.convert_tokens_to_ids("<|call|>")
    model.api.backend.ending.tokens = [end_token]
    expected = Turn("", "Hm.", (("get_weather", {"city": "Lima"}),))
    assert (await model.answers(text, tools=[WEATHER]), model.api.allows(text)) == (expected, True)


@pytest.mark.parametrize(
    ("name", "effort", "text", "expected"),
    [
        ("Gemma 4", None, "<|channel>thought\n<channel|>Hi", Turn("Hi")),
        ("Gemma 4", "high", "<|channel>thought\nHm<channel|>Hi<channel|>!", Turn("Hi!", "Hm")),
        ("Ministral 3", None, "Sure. [THINK]Hm[/THINK]Hi", Turn("Sure. Hi", "Hm")),
        ("gpt-oss", None, "<|channel|>final<|message|>Hi<|end|>", Turn("Hi")),
    ],
)
async def test_a_special_token_out_of_place_never_becomes_text(name, effort, text, expected):
    assert await Model(source_of(name)).answers(text, reasoning_effort=effort) == expected


async def test_markers_that_only_the_prompt_without_tools_shows_are_found():
    model = Model(corpus.template("llama.cpp/ibm-granite-granite-3.3-2B-Instruct"), "text")
    assert await model.answers("<think>Hm</think>Hi") == Turn("Hi", "Hm")


async def test_a_call_inside_reasoning_that_never_ends_is_an_error():
    model = Model(source_of("Qwen3.5"))
    model.api.backend.replies = [
        "Hm.<tool_call>\n<function=get_weather>\n</function>\n</tool_call>"
    ]
    error_reply(await model.api.chat(tools=[WEATHER]), 422)
