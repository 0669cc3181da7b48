"""Tests grammars on an engine that really decodes under them."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.replies import chat_chunks, chat_reply, error_reply, response_events, streamed_text
from tests.unit.toys import json_schema


class Poem(pydantic.BaseModel):
    lines: int = pydantic.Field(ge=1, le=99)
    rhymes: bool


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


POEM = json_schema(Poem.model_json_schema() | {"additionalProperties": False})
WEATHER = openai.pydantic_function_tool(Weather, name="weather")


def only_choice(response):
    (choice,) = chat_reply(response).choices
    return choice


def test_the_sdk_parses_a_typed_answer_whatever_the_prompt_asks(server):
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": "Write a poem."}],
        "response_format": Poem,
        "n": 3,
    }
    with server.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (server.openai.chat.completions.parse(**request), streamed):
        assert [type(choice.message.parsed) for choice in reply.choices] == [Poem] * 3


def test_json_object(server, reference):
    closers = {
        token: 12 for text in ('"}', "}", '":') for token in reference.tokenizer.encode(text)
    }
    fields = {"temperature": 0, "logit_bias": closers, "max_tokens": 60}
    choice = only_choice(
        server.chat("Say hello.", response_format={"type": "json_object"}, **fields)
    )
    assert isinstance(json.loads(choice.message.content), dict)


def test_a_model_that_prefers_spaces_cannot_stall_in_them(server, reference):
    spaces = {reference.tokenizer.encode(text)[0]: 100 for text in (" ", "  ", "\n", "\t")}
    choice = only_choice(server.chat(response_format=POEM, logit_bias=spaces, max_tokens=40))
    assert re.fullmatch(r'{"lines": \d+, ?"rhymes": (true|false)}', choice.message.content)


def test_json_that_is_cut_short_is_length(server):
    assert only_choice(server.chat(response_format=POEM, max_tokens=3)).finish_reason == "length"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[A-C]\d{3}"}}, r"[A-C]\d{3}"),
        ({"guided_choice": ["north", "south"]}, "north|south"),
        ({"guided_grammar": 'root ::= "x=" [0-9] ";"'}, r"x=\d;"),
    ],
)
def test_vllms_constraints(server, fields, pattern):
    chunks = chat_chunks(server.chat("Write a poem.", stream=True, **fields))
    assert re.fullmatch(pattern, streamed_text(chunks))
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_what_the_grammar_cannot_prevent_is_an_error(server):
    ones = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    before = server.metric("llmserve_structured_outputs_total", outcome="resampled")
    assert "uniqueItems" in error_reply(server.chat(response_format=json_schema(ones)), 422).message
    assert server.metric("llmserve_structured_outputs_total", outcome="resampled") == before + 2


def test_masked_tokens_keep_finite_log_probabilities(server):
    choice = only_choice(server.chat(guided_choice=["zq"], logprobs=True, top_logprobs=5))
    assert "".join(entry.token for entry in choice.logprobs.content) == "zq"
    assert all(-9999 <= other.logprob <= 0 for other in choice.logprobs.content[0].top_logprobs)


def test_a_strict_call_keeps_to_its_enum_and_round_trips(server):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    request = {"model": "m", "messages": messages, "tools": [WEATHER], "temperature": 0}
    with server.openai.chat.completions.stream(
        **request, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Weather)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    typed = server.openai.chat.completions.parse(
        **request, tool_choice="none", response_format=Poem
    )
    assert type(typed.choices[0].message.parsed) is Poem


def test_under_auto_the_model_calls_a_tool_and_then_answers(server):
    def tool(name, description, **types):
        properties = {name: {"type": kind} for name, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    tools = [
        tool("get_weather", "Current weather in a city", city="string"),
        tool("add", "Add two numbers", a="number", b="number"),
    ]
    messages = [{"role": "user", "content": "Is it raining in Lima right now?"}]
    fields = {"tools": tools, "temperature": 0, "parallel_tool_calls": False, "max_tokens": 60}
    message = only_choice(server.chat(messages=messages, **fields)).message
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Lima"}')

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "clear"}'}
    answer = only_choice(server.chat(messages=[*messages, message.model_dump(), result], **fields))
    assert answer.finish_reason == "stop"
    assert "clear" in answer.message.content


def test_the_grammar_for_auto_leaves_text_alone(server, reference):
    fields = {"messages": [{"role": "user", "content": "Hello"}], "tools": [WEATHER]}
    prompt = server.http.post("/tokenize", json={"model": "m"} | fields).json()["tokens"]
    greedy = {"temperature": 0, "max_tokens": 8}
    raw = server.http.post("/v1/completions", json={"model": "m", "prompt": prompt} | greedy)
    free = raw.json()["choices"][0]["text"]
    assert only_choice(server.chat(**fields, **greedy)).message.content == free != ""


def test_responses(server):
    client = server.openai.responses
    assert type(client.parse(model="m", input="A poem.", text_format=Poem).output_parsed) is Poem
    body = {
        "model": "m",
        "input": "Weather in Lima?",
        "tools": [{"type": "function", **WEATHER["function"]}],
        "tool_choice": {"type": "function", "name": "weather"},
        "stream": True,
    }
    (call,) = response_events(server.http.post("/v1/responses", json=body))[-1].response.output
    Weather.model_validate_json(call.arguments)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('start: line~2\nline: "say \\"" /[^\\n]{1,6}/ "\\n"', r'(say ".{1,6}\n){2}'),
        ('start: "(" start ")" | "\\\\" /[0-9]/', r"\(*\\\d\)*"),
    ],
    ids=["lines", "recursive"],
)
def test_a_custom_tools_input_keeps_to_its_grammar(server, grammar, pattern):
    output_format = {"type": "grammar", "syntax": "lark", "definition": grammar}
    with server.openai.responses.stream(
        model="m",
        input="Greet me.",
        tools=[{"type": "custom", "name": "run", "format": output_format}],
        tool_choice={"type": "custom", "name": "run"},
        temperature=0,
        max_output_tokens=100,
    ) as stream:
        (call,) = stream.get_final_response().output
    assert call.type == "custom_tool_call"
    assert re.fullmatch(pattern, call.input)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: A B\nA: /a+/\nB: "ab"',
        'start: ("yes " | "no ") A B\nA: /a+/\nB: "ab"',
        'root ::= "a" root',
        'start: /[ab]+/ "b" "c"',
    ],
)
def test_a_grammar_that_can_never_end_affects_only_its_own_request(server, grammar):
    for _ in range(2):
        response = server.chat(guided_grammar=grammar, max_tokens=12)
        assert response.status_code == 400 or only_choice(response).finish_reason == "length"
    chat_reply(server.chat(max_tokens=1))


def test_a_grammar_that_fails_in_the_engine_is_the_clients_error(server):
    # Its first token is cheap, and then each state of the lexer has thousands of successors.
    grammar = 'start: "x" A\nA: /(.*a.{40}){40}z/ & ~/.*b.{60}/'
    # The matcher fails, or else allows only the end token and leaves the rest to verification.
    assert server.chat(guided_grammar=grammar, max_tokens=40).status_code in (400, 422)


def test_a_choice_among_twenty_thousand(server):
    labels = [f"label {number}" for number in range(20_000)]
    assert only_choice(server.chat(guided_choice=labels, max_tokens=16)).message.content in labels
