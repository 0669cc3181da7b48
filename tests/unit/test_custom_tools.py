"""Tests custom tools, and the deprecated `functions`, in the generic format."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseCustomToolCall

from llmserve.constraints.custom_input import InputReader, input_of
from llmserve.constraints.escaping import BYTES, escaped_regex
from llmserve.constraints.grammar import matcher_for, matches
from llmserve.constraints.input_grammar import COMMON
from llmserve.protocol.card import ALL_FEATURES
from tests.replies import chat_chunks, chat_reply, error_reply, strictly
from tests.unit.conftest import Api
from tests.unit.test_tools import LIMA, OSLO, WEATHER
from tests.unit.toys import hermes, toy_card

GRAMMAR = {"syntax": "regex", "definition": r'say ".+"\n'}
SAY = {"type": "custom", "name": "say", "format": {"type": "grammar", **GRAMMAR}}
CHAT_SAY = {
    "type": "custom",
    "custom": {"name": "say", "format": {"type": "grammar", "grammar": GRAMMAR}},
}
NOTE = {"type": "custom", "name": "note"}
FUNCTION = WEATHER["function"]
TEXT = 'say "é\\🦜"\n'
QUESTION = [{"role": "user", "content": "Hi"}]


def call(name, text=TEXT):
    return name, json.dumps({"input": text}, ensure_ascii=False)


def lark(definition):
    return SAY | {"format": {"type": "grammar", "syntax": "lark", "definition": definition}}


def acceptor(grammar, vocabulary=BYTES):
    """Returns a function that says whether the grammar matches a text."""
    matcher, tokenizer = matcher_for(grammar, vocabulary), vocabulary.llguidance_tokenizer
    assert not matcher.is_error(), matcher.get_error()
    encode = getattr(vocabulary, "encode_rendered", tokenizer.greedy_tokenize)

    def accepts(text):
        tokens = [*encode(text), tokenizer.eos_token]
        return matcher.validate_tokens(tokens) == len(tokens)

    return accepts


@given(st.lists(st.sampled_from('a"\\\n/ud8}é🦜\0\ud7ff')).map("".join), st.data())
def test_arguments_become_the_same_input_however_they_are_cut(text, data):
    ensure_ascii, indent = data.draw(st.booleans()), data.draw(st.sampled_from([None, 2]))
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii, indent=indent)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(arguments)))))
    by_cuts = [arguments[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    for pieces in (by_cuts, arguments):
        assert "".join(map(InputReader().feed, pieces)) == text
    assert input_of(arguments) == text


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?s:.)a.|(?i)\n[N\\]+",
        r"(?s)(.(?-s).).",
        r'[^a]\s?["\]\[]{1,2}',
        r"[[:punct:]&&[^\/]]\pN?\P{Ll}",
        r"(?P<x>\x22|\u{5c}|\u0009)+\/?n",
        r'^[]\t-"]*\W$',
    ],
)
def test_an_escaped_regex_matches_only_the_escaped_texts(pattern):
    rng, verdicts = random.Random(0), set()
    raw, escaped = (acceptor(f"start: /{each}/") for each in (pattern, escaped_regex(pattern)))
    for _ in range(1500):
        text = "".join(rng.choices('anN"\\\n\t\x01/]é', k=rng.randint(1, 4)))
        verdicts.add(raw(text))
        assert escaped(json.dumps(text, ensure_ascii=False)[1:-1]) == raw(text), text
        if escaped(text):
            assert raw(json.loads(f'"{text}"')), text
    assert verdicts == {True, False}


@pytest.mark.parametrize("name", COMMON)
def test_each_common_terminal_is_the_same_as_llguidances(name):
    either = f"({name} & ~OURS) | (OURS & ~{name})"
    grammar = f'start: "n" | X\nX: "y" ({either})\nOURS: /{COMMON[name]}/\n%import common.{name}'
    (yes,) = BYTES.llguidance_tokenizer.greedy_tokenize("y")
    assert matches(grammar, "n", BYTES)
    assert not matcher_for(grammar, BYTES).compute_logit_bias()[yes]


async def test_responses_streams_the_input_and_takes_the_call_back(api):
    api.backend.replies = [hermes(call("ns.say"), OSLO, call("note", "b"))]
    space = {"type": "namespace", "name": "ns", "description": "Speech.", "tools": [SAY]}
    request = {"model": "toy", "tools": [space, NOTE, {"type": "function", **FUNCTION}]}
    async with api.openai.responses.stream(input="Hi", **request) as stream:
        events = [event async for event in stream]
    assert api.allows(*api.backend.replies)
    assert json.dumps(GRAMMAR["definition"])[1:-1] in api.prompt

    added, *deltas, done, ended = (e for e in events if getattr(e, "output_index", None) == 0)
    assert (added.item.type, added.item.input) == ("custom_tool_call", "")
    assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert done.type == "response.custom_tool_call_input.done"
    assert "".join(event.delta for event in deltas) == done.input == ended.item.input == TEXT

    say, weather, note = output = (await api.respond(**request)).json()["output"]
    assert (say["name"], say["namespace"], say["input"]) == ("say", "ns", TEXT)
    assert (weather["arguments"], note["input"]) == (OSLO[1], "b")
    assert say.pop("status") == "completed"  # OpenAI sends this too, but its SDK's type lacks it.
    strictly(ResponseCustomToolCall, say)

    result = {"type": "custom_tool_call_output", "call_id": say["call_id"], "output": "Said."}
    assert (await api.respond(**request, input=[*QUESTION, *output, result])).status_code == 200
    assert call("ns.say")[1] in api.prompt
    assert "Said." in api.prompt


async def test_chat_gives_the_same_calls_streamed_or_not(api):
    api.backend.replies = [hermes(OSLO, call("say"))]
    request = {"model": "toy", "messages": QUESTION, "tools": [WEATHER, CHAT_SAY], "n": 2}
    for choice in chat_reply(await api.chat(**request)).choices:
        weather, say = choice.message.tool_calls
        assert (weather.function.arguments, choice.finish_reason) == (OSLO[1], "tool_calls")
        assert (say.type, say.custom.name, say.custom.input) == ("custom", "say", TEXT)
    stream = await api.openai.chat.completions.create(**request, stream=True)
    choices = [choice async for chunk in stream for choice in chunk.choices]
    for index in range(2):
        calls = [c for each in choices if each.index == index for c in each.delta.tool_calls or ()]
        first, *rest = (delta for delta in calls if delta.index == 1)
        assert (first.type, first.custom) == ("custom", {"name": "say", "input": ""})
        assert "".join(delta.custom["input"] for delta in rest) == TEXT


@pytest.mark.parametrize("route", ["chat", "respond"])
async def test_tool_choice_may_name_a_custom_tool(api, route):
    if route == "chat":
        tools, named = [WEATHER, CHAT_SAY], {"type": "custom", "custom": {"name": "say"}}
        allowed = {"allowed_tools": {"mode": "required", "tools": [named]}}
    else:
        tools, named = [{"type": "function", **FUNCTION}, SAY], {"type": "custom", "name": "say"}
        allowed = {"mode": "required", "tools": [named]}
    api.backend.replies = [once := hermes(call("say"))]
    twice = hermes(call("say"), call("say"))
    for choice, may_repeat in ((named, False), ({"type": "allowed_tools", **allowed}, True)):
        response = await getattr(api, route)(tools=tools, tool_choice=choice)
        assert response.status_code == 200, response.text
        verdicts = [api.allows(text) for text in (once, twice, hermes(OSLO), "Hello")]
        assert verdicts == [True, may_repeat, False, False]


async def test_a_call_that_is_cut_short_is_incomplete(api):
    api.backend.replies = [text := hermes(call("say"))]
    reply = (await api.respond(tools=[SAY], max_output_tokens=text.index("é") - 1)).json()
    (item,) = reply["output"]
    assert (reply["status"], item["status"], item["input"]) == ("incomplete", "incomplete", "say ")


@pytest.mark.parametrize(
    "arguments",
    ["{}", '{"input": 1}', '{"input": "a", "input": "b"}', r'{"input": "\ud83e!"}', '{"a": "b"}'],
)
async def test_arguments_that_are_not_an_input_are_an_error(api, arguments):
    api.backend.replies = [hermes(("note", arguments))]
    assert error_reply(await api.respond(tools=[NOTE]), 422).param == "tools[0].format"
    streamed = (await api.respond(tools=[NOTE], stream=True)).text
    assert re.findall(r"event: (.*(?:done|failed|completed))", streamed) == ["response.failed"]


@pytest.mark.parametrize(
    "definition",
    [
        "",
        "start: missing",
        "start: /(?=a)/",
        'root ::= "a"',
        "start: A\nA: /a+/ & /a/",
        'start: A\nA: "x" ~/a/',
        "start: %json {}",
        'start: "a" start | %json {}',
        "start: <[5]>",
        'start: a "b"\na[lazy]: /a+/',
        "start: /a b/x",
        '%llguidance {"allow_invalid_utf8": true}\nstart: "a"',
        'start: a::0\na::_ : "a" %if bit_clear(0)',
    ],
)
async def test_a_grammar_that_cannot_be_enforced_is_refused_by_name(api, definition):
    assert error_reply(await api.respond(tools=[lark(definition)]), 400).param == "tools[0].format"
    assert api.backend.requests == []


@pytest.mark.parametrize(
    ("tool", "param"),
    [
        (NOTE | {"format": {"type": "json"}}, "format.type"),
        (NOTE | {"format": {"type": "grammar", "syntax": "lark"}}, "format.definition"),
        (NOTE | {"format": {"type": "text", "definition": "a"}}, "format.definition"),
        (NOTE | {"parameters": {"type": "object"}}, "parameters"),
        (NOTE | {"allowed_callers": ["programmatic"]}, "allowed_callers"),
    ],
)
async def test_a_faulty_tool_is_refused_by_name(api, tool, param):
    assert error_reply(await api.respond(tools=[tool]), 400).param == f"tools[0].{param}"


@pytest.mark.parametrize(
    ("definition", "text"),
    [('start: /.*/ "END"', "a END"), ('start: "a" /[b\\n]/ "c"\n%ignore /\\s/', "a \nc")],
)
async def test_the_clients_own_grammar_has_the_last_word(api, definition, text):
    """These texts can be derived from the rules, but llguidance's lexer reads them otherwise."""
    api.backend.replies = [hermes(call("say", text))]
    assert error_reply(await api.respond(tools=[lark(definition)]), 422).param == "tools[0].format"
    assert api.allows(*api.backend.replies)


async def test_two_tools_may_share_a_grammar_or_only_its_names(api):
    tools = [lark(f'start: A\nA: "{text}"') | {"name": name} for name, text in ("fa", "ga", "hb")]
    await api.respond(tools=tools)
    assert api.allows(hermes(call("f", "a"), call("g", "a"), call("h", "b")))
    assert not api.allows(hermes(call("h", "a")))


@pytest.mark.parametrize("missing", [{"grammar"}, {"grammar", "guide"}])
async def test_a_backend_that_reads_no_grammar_takes_only_free_form_tools(missing):
    api = Api(toy_card(features=ALL_FEATURES - missing))
    api.backend.replies = [hermes(("note", json.dumps({"input": TEXT})))]
    assert (await api.respond(tools=[NOTE])).json()["output"][0]["input"] == TEXT
    error = error_reply(await api.chat(tools=[CHAT_SAY]), 400)
    assert (error.param, error.code) == ("tools[0].custom.format", "unsupported_parameter")


async def test_functions_are_tools_whose_one_call_has_the_old_shape(api):
    api.backend.replies = [hermes(OSLO)]
    await api.chat(tools=[WEATHER], parallel_tool_calls=False)
    as_tools = api.sent
    (choice,) = chat_reply(await api.chat(functions=[FUNCTION])).choices
    assert (api.sent.prompt, api.sent.grammar) == (as_tools.prompt, as_tools.grammar)
    assert not api.allows(hermes(OSLO, LIMA))
    called = choice.message.function_call
    assert (called.name, called.arguments) == OSLO
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)

    chunks = [c.choices[0] for c in chat_chunks(await api.chat(functions=[FUNCTION], stream=True))]
    deltas = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == OSLO
    assert chunks[-1].finish_reason == "function_call"
    assert not any(chunk.delta.tool_calls for chunk in chunks)

    api.backend.replies = ["Cold."]
    result = {"role": "function", "name": "weather", "content": "-3 C"}
    messages = [*QUESTION, choice.message.model_dump(), result]
    reply = await api.chat(messages=messages, functions=[FUNCTION], function_call="none")
    assert chat_reply(reply).choices[0].finish_reason == "stop"
    assert "-3 C" in api.prompt
    assert not api.allows(hermes(OSLO))


async def test_function_call_forces_the_function_that_it_names(api):
    api.backend.replies = [hermes(OSLO)]
    functions = [FUNCTION, {"name": "time"}]
    chat_reply(await api.chat(functions=functions, function_call={"name": "weather"}))
    verdicts = [api.allows(text) for text in (hermes(OSLO), hermes(("time", "{}")), "Hello")]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [FUNCTION], "tools": [WEATHER]}, "functions"),
        ({"functions": [FUNCTION], "tool_choice": "required"}, "functions"),
        ({"functions": [FUNCTION, FUNCTION]}, "functions"),
        ({"function_call": "none", "tools": [WEATHER]}, "function_call"),
        ({"function_call": {"name": "weather"}}, "function_call"),
        (
            {"functions": [{"name": "f", "parameters": {"type": "array"}, "strict": True}]},
            "functions[0].parameters",
        ),
    ],
)
async def test_faulty_functions_are_refused_by_name(api, fields, param):
    assert error_reply(await api.chat(**fields), 400).param == param
