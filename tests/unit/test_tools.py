"""Tests tool calls in the generic format. Models' own formats are tested in tests/formats."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from llmserve.routing.text_model import PromptOptions
from tests.formats.corpus import qwen3
from tests.replies import chat_chunks, chat_reply, error_reply
from tests.unit.conftest import Api
from tests.unit.toys import byte_tokenizer, hermes, json_schema, toy_card

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TIME = {"type": "function", "function": {"name": "time"}}
OSLO, LIMA = ("weather", '{"city": "Oslo"}'), ("weather", '{"city":"Lima"}')


def calls_in(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


async def choice_for(api, output, **fields):
    api.backend.replies = [output]
    choice = chat_reply(await api.chat(**{"tools": [WEATHER, TIME]} | fields)).choices[0]
    assert api.allows(output)
    return choice


async def test_tools_with_a_format_allow_a_call_or_an_answer(api):
    schema = json_schema({"properties": {"name": {"type": "string"}}, "required": ["name"]})
    called = await choice_for(api, hermes(OSLO), response_format=schema)
    assert calls_in(called.message) == [OSLO]
    answer = '{"name": "[TOOL_CALL] tool_call"}'
    assert (await choice_for(api, answer, response_format=schema)).message.content == answer
    assert not api.allows("It is sunny.")


async def test_text_may_come_before_calls(api):
    choice = await choice_for(api, "Let me see.\n" + hermes(OSLO))
    assert (choice.message.content, calls_in(choice.message)) == ("Let me see.", [OSLO])
    assert not api.allows(hermes(("unknown", "{}")))


@pytest.mark.parametrize("kind", ["special", "ordinary"])
async def test_the_call_that_the_generic_prompt_shows_can_be_copied(kind):
    api = Api(toy_card(tokenizer=byte_tokenizer(**{kind: ["<tool_call>", "</tool_call>"]})))
    await api.chat(tools=[WEATHER])
    assert api.allows(api.backend.vocabulary.escape("Wait. " + hermes(OSLO)))
    assert not api.allows(api.backend.vocabulary.escape("Wait. " + hermes(("unknown", "{}"))))


async def test_under_auto_only_a_markers_token_starts_the_grammar_but_any_call_is_verified():
    api = Api(qwen3("special"))
    spelled = api.backend.vocabulary.escape
    api.backend.replies = [spelled("Wait.\n" + hermes(OSLO))]
    reply = chat_reply(await api.chat(tools=[WEATHER]))
    assert calls_in(reply.choices[0].message) == [OSLO]

    invalid = "Wait.\n" + hermes(("weather", '{"city": "Rome"}'))
    assert (api.allows(invalid), api.allows(spelled(invalid))) == (False, True)
    for wrong in (invalid, "Wait.\n" + hermes(("unknown", "{}"))):
        api.backend.replies = [spelled(wrong)]
        error_reply(await api.chat(tools=[WEATHER]), 422)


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
    assert api.allows(hermes(("f", '{"city": 1, "unit": 2}')))


async def test_llamas_tag_may_come_before_a_call():
    api = Api(toy_card(tokenizer=byte_tokenizer(["<|python_tag|>"])), PromptOptions("llama3"))
    call = f'<|python_tag|>{{"name": "weather", "parameters": {OSLO[1]}}}'
    assert calls_in((await choice_for(api, call)).message) == [OSLO]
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
        "one": hermes(OSLO),
        "two": hermes(OSLO, LIMA),
        "other": hermes(("time", "{}")),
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
    api.backend.replies = [hermes(("f", '{"ids": [1, 1]}'))]
    assert (
        error_reply(await api.chat(tools=[TIME, tool]), 422).param == "tools[1].function.parameters"
    )
    tool["function"]["strict"] = True
    assert "'uniqueItems'" in error_reply(await api.chat(tools=[tool]), 400).message


async def test_streamed_calls_are_named_first_and_then_only_continued(api):
    api.backend.replies = [hermes(OSLO, LIMA)]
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
    api.backend.replies = [hermes(OSLO)]
    choice = chat_reply(await api.chat(tools=[WEATHER], max_tokens=49)).choices[0]
    assert (choice.finish_reason, calls_in(choice.message)) == ("length", [("weather", '{"ci')])


async def test_stop_strings_do_not_cut_reasoning_or_arguments():
    api = Api(qwen3())
    choice = await choice_for(api, "<think>Oslo</think>" + hermes(OSLO), stop="Oslo")
    assert (choice.message.reasoning_content, calls_in(choice.message)) == ("Oslo", [OSLO])


async def test_the_sdks_own_reply_can_be_sent_back(api):
    api.backend.replies = [hermes(OSLO), "Cold."]
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    messages = [{"role": "user", "content": "Oslo?"}]
    async with api.openai.chat.completions.stream(
        model="toy", messages=messages, tools=tools
    ) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "-3"}
    chat_reply(await api.chat(messages=[*messages, message.model_dump(), result], tools=tools))
    assert hermes(OSLO) in api.prompt
    assert "The tool returned: -3\n" in api.prompt


REASONING_API = Api(qwen3())


@settings(max_examples=40)
@given(
    st.sampled_from(["", "<think>é\n\nEND</think>\n"]),
    st.text("aEND🦜 \n<", max_size=8),
    st.lists(st.sampled_from([OSLO, LIMA]), max_size=2),
    st.integers(1, 160),
)
async def test_a_stream_folds_to_the_unstreamed_reply(reasoning, text, calls, limit):
    api = REASONING_API
    api.backend.replies = [reasoning + text + (hermes(*calls) if calls else "")]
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
