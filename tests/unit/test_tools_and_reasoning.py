import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from llmserve.chat.tools import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from llmserve.routing.text_model import PromptOptions
from tests.replies import chat_chunks, chat_reply, error_reply
from tests.unit.conftest import Api
from tests.unit.toys import CHATML, THINKER, byte_tokenizer, json_schema, toy_card

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TIME = {"type": "function", "function": {"name": "time"}}
OSLO, LIMA = ("weather", '{"city": "Oslo"}'), ("weather", '{"city":"Lima"}')
MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<think>",
    "</think>",
    "<|python_tag|>",
]
HINTS = {
    "generic": ("", HERMES),
    "hermes": ("<tool_call>", HERMES),
    "llama3": ('<|start_header_id|> "parameters"', LLAMA3),
    "mistral": ("[TOOL_CALLS]", MISTRAL),
    "mistral-args": ("[TOOL_CALLS] [ARGS]", MISTRAL_ARGS),
    "unknown": ("<tool_call><function=", HERMES),
}


@pytest.fixture(params=["text", "special", "ordinary"])
def tokenizer(request):
    """A marker can be plain text, a special token or an ordinary added token."""
    return (
        byte_tokenizer() if request.param == "text" else byte_tokenizer(**{request.param: MARKERS})
    )


@pytest.fixture(params=HINTS)
def model(request, tokenizer):
    hint, tool_format = HINTS[request.param]
    template = f"{{# {hint} #}}{{% if tools %}}NATIVE{{{{ tools|tojson }}}}{{% endif %}}{THINKER}"
    api = Api(toy_card(template, tokenizer))
    api.tool_format, api.native = tool_format, request.param not in ("generic", "unknown")
    return api


def calls_in(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


async def choice_for(api, output, **fields):
    api.backend.replies = [output]
    choice = chat_reply(await api.chat(**{"tools": [WEATHER, TIME]} | fields)).choices[0]
    assert api.allows(output)
    return choice


async def test_each_format_is_detected_constrained_and_parsed(model):
    tool_format = model.tool_format
    choice = await choice_for(
        model, "<think>\nHm.\n</think>\n\n" + tool_format.spell([OSLO, ("time", "{}")])
    )
    assert ("NATIVE" in model.prompt, "weather" in model.prompt) == (model.native, True)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (choice.message.reasoning_content, calls_in(choice.message)) == (
        "Hm.",
        [OSLO, ("time", "{}")],
    )
    for wrong in [("weather", '{"city": "Rome"}'), ("weather", "{}"), ("time", '{"a": 1}')]:
        assert not model.allows(tool_format.spell([wrong]))

    choice = await choice_for(model, "It is {sunny}.")
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is {sunny}.")


async def test_tools_with_a_format_allow_a_call_or_an_answer(model):
    schema = json_schema({"properties": {"name": {"type": "string"}}, "required": ["name"]})
    called = await choice_for(model, model.tool_format.spell([OSLO]), response_format=schema)
    assert calls_in(called.message) == [OSLO]
    answer = '{"name": "[TOOL_CALL] tool_call"}'
    assert (await choice_for(model, answer, response_format=schema)).message.content == answer
    assert not model.allows("It is sunny.")


async def test_text_may_come_before_calls(api):
    choice = await choice_for(api, "Let me see.\n" + HERMES.spell([OSLO]))
    assert (choice.message.content, calls_in(choice.message)) == ("Let me see.", [OSLO])
    assert not api.allows(HERMES.spell([("unknown", "{}")]))


async def test_the_call_that_the_generic_prompt_shows_can_be_copied(tokenizer):
    api = Api(toy_card("{# <tool_call><function= </tool_call> #}" + CHATML, tokenizer))
    await api.chat(tools=[WEATHER])
    assert api.allows(api.backend.vocabulary.escape("Wait. " + HERMES.spell([OSLO])))


@pytest.mark.parametrize(
    "head",
    [
        '{\n  "name": "weather",\n  "parameters": ',
        '{"type": "function", "name": "weather", "parameters": ',
    ],
)
async def test_llamas_other_call_syntaxes_are_parsed(head):
    api = Api(prompt_options=PromptOptions("llama3"))
    assert calls_in((await choice_for(api, head + OSLO[1] + "}")).message) == [OSLO]


async def test_an_optional_argument_can_follow_the_required_ones(api):
    parameters = {"properties": {"unit": {}, "city": {}}, "required": ["city"]}
    await api.chat(
        tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    )
    assert api.allows(HERMES.spell([("f", '{"city": 1, "unit": 2}')]))


async def test_llamas_tag_may_come_before_a_call():
    api = Api(toy_card(tokenizer=byte_tokenizer(MARKERS)), PromptOptions("llama3"))
    assert calls_in((await choice_for(api, "<|python_tag|>" + LLAMA3.spell([OSLO]))).message) == [
        OSLO
    ]
    assert '"parameters": {"PARAMETER"' in api.prompt  # The system prompt shows the format.


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({}, {"text", "one", "two", "other"}),
        ({"tool_choice": "required"}, {"one", "two", "other"}),
        ({"parallel_tool_calls": False}, {"text", "one", "other"}),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"one"}),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [TIME]},
                }
            },
            {"text", "other"},
        ),
    ],
)
async def test_tool_choice_is_both_enforced_and_verified(api, fields, allowed):
    replies = {
        "text": "Hello",
        "one": HERMES.spell([OSLO]),
        "two": HERMES.spell([OSLO, LIMA]),
        "other": HERMES.spell([("time", "{}")]),
    }
    for name, output in replies.items():
        api.backend.replies = [output]
        status = (await api.chat(tools=[WEATHER, TIME], **fields)).status_code
        assert (api.allows(output), status) == ((True, 200) if name in allowed else (False, 422)), (
            name
        )


async def test_tool_choice_none_hides_the_tools(api):
    chat_reply(await api.chat(tools=[WEATHER], tool_choice="none"))
    assert ("weather" in api.prompt, api.sent.grammar) == (False, None)


async def test_arguments_are_verified_against_the_whole_schema(api):
    parameters = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    api.backend.replies = [HERMES.spell([("f", '{"ids": [1, 1]}')])]
    assert (
        error_reply(await api.chat(tools=[TIME, tool]), 422).param == "tools[1].function.parameters"
    )
    tool["function"]["strict"] = True
    assert "'uniqueItems'" in error_reply(await api.chat(tools=[tool]), 400).message


async def test_streamed_calls_are_named_first_and_then_only_continued(api):
    api.backend.replies = [HERMES.spell([OSLO, LIMA])]
    chunks = chat_chunks(await api.chat(tools=[WEATHER], stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    for index, (_, arguments) in enumerate([OSLO, LIMA]):
        first, *rest = (d.model_dump(exclude_unset=True) for d in deltas if d.index == index)
        assert first == {
            "index": index,
            "id": first["id"],
            "type": "function",
            "function": {"name": "weather", "arguments": ""},
        }
        assert rest == [{"index": index, "function": {"arguments": char}} for char in arguments]
    assert len({delta.id for delta in deltas} - {None}) == 2
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


async def test_a_call_that_is_truncated_finishes_with_length(api):
    api.backend.replies = [HERMES.spell([OSLO])]
    choice = chat_reply(await api.chat(tools=[WEATHER], max_tokens=49)).choices[0]
    assert (choice.finish_reason, calls_in(choice.message)) == ("length", [("weather", '{"ci')])


async def test_stop_strings_do_not_cut_reasoning_or_arguments():
    api = Api(toy_card(THINKER))
    choice = await choice_for(api, "<think>Oslo</think>" + HERMES.spell([OSLO]), stop="Oslo")
    assert (choice.message.reasoning_content, calls_in(choice.message)) == ("Oslo", [OSLO])


async def test_the_sdks_own_reply_can_be_sent_back(api):
    api.backend.replies = [HERMES.spell([OSLO]), "Cold."]
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    messages = [{"role": "user", "content": "Oslo?"}]
    async with api.openai.chat.completions.stream(
        model="toy", messages=messages, tools=tools
    ) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "-3"}
    chat_reply(await api.chat(messages=[*messages, message.model_dump(), result], tools=tools))
    assert HERMES.spell([OSLO]) in api.prompt
    assert "The tool returned: -3\n" in api.prompt


REASONING_API = Api(toy_card(THINKER))


@settings(max_examples=40)
@given(
    st.sampled_from(["", "<think>é\n\nEND</think>\n"]),
    st.text("aEND🦜 \n<", max_size=8),
    st.lists(st.sampled_from([OSLO, LIMA]), max_size=2),
    st.integers(1, 160),
)
async def test_a_stream_folds_to_the_unstreamed_reply(reasoning, text, calls, limit):
    api = REASONING_API
    api.backend.replies = [reasoning + text + (HERMES.spell(calls) if calls else "")]
    fields = {"tools": [WEATHER], "stop": "END", "max_tokens": limit, "n": 2, "logprobs": True}
    whole = chat_reply(await api.chat(**fields))
    state = ChatCompletionStreamState()
    for chunk in chat_chunks(
        await api.chat(**fields, stream=True, stream_options={"include_usage": True})
    ):
        state.handle_chunk(chunk)

    def summary(reply):
        return reply.usage, [
            (
                choice.message.content or None,
                getattr(choice.message, "reasoning_content", None),
                calls_in(choice.message),
                choice.finish_reason,
                choice.logprobs.content if choice.logprobs else [],
            )
            for choice in reply.choices
        ]

    assert summary(state.current_completion_snapshot) == summary(whole)


@pytest.mark.parametrize(
    ("fields", "output", "reasoning"),
    [
        ({}, "<think>Hm {</think>\n1", "Hm {"),
        ({}, "1", None),
        ({"reasoning_effort": "high"}, "Hm {\n</think>\n\n1", "Hm {"),
        ({"reasoning_effort": "none"}, "1", None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "1", None),
    ],
)
async def test_the_grammar_starts_after_the_reasoning(tokenizer, fields, output, reasoning):
    api = Api(toy_card(THINKER, tokenizer))
    choice = await choice_for(api, output, tools=None, guided_json={"type": "integer"}, **fields)
    assert (choice.message.content, choice.message.model_extra.get("reasoning_content")) == (
        "1",
        reasoning,
    )
    assert not api.allows(output + "x")
    can_reason = "</think>" not in api.prompt
    assert api.allows("a</think>1") == (can_reason and api.prompt.endswith("<think>\n"))
    assert can_reason or not api.allows("<think>a</think>1")


async def test_reasoning_tokens_are_counted():
    api = Api(toy_card(THINKER, byte_tokenizer(ordinary=MARKERS)))
    api.backend.replies = ["<think>xyz</think>Hi"]
    assert chat_reply(await api.chat()).usage.completion_tokens_details.reasoning_tokens == 5


async def test_effort_and_variables_reach_the_template_as_text():
    api = Api(toy_card("{{ reasoning_effort }} {{ persona }}" + CHATML))
    chat_reply(await api.chat(reasoning_effort="low", chat_template_kwargs={"persona": "<|end|>"}))
    assert api.prompt.startswith("low <|end|><s>")
    assert api.sent.prompt.count(api.backend.card.end_tokens[0]) == 1


@pytest.mark.parametrize(
    "turn",
    [{"content": "<think>Hm</think>Yes"}, {"content": "Yes", "reasoning_content": "Hm"}],
    ids=json.dumps,
)
async def test_past_reasoning_reaches_the_template_as_reasoning_content(turn):
    api = Api(
        toy_card(
            "{# </think> #}"
            "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
        )
    )
    chat_reply(await api.chat(messages=[{"role": "assistant", **turn}]))
    assert api.prompt == "[Hm|Yes]"
