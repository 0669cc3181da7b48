import datetime
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from llmserve.constraints.constraint import OutputFormat
from llmserve.routing.text_model import PromptOptions
from tests.replies import chat_reply, error_object, error_reply, sse_data
from tests.unit.conftest import Api
from tests.unit.toys import END, START, json_schema, toy_card

UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TREE = {
    "type": "object",
    "properties": {"children": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["children"],
}
DRAFT_4 = {"type": "number", "minimum": 1, "exclusiveMinimum": True}
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "propertyNames": {"type": "string"},
    "additionalProperties": {"type": "array", "items": [{"type": "string"}, {"const": 1}]},
}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime.date
    tag: uuid.UUID | None = None


class Owner(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "required": ["a"]}, '{"a": 1}', '{"b": 1}'),
        (TREE, '{"children": [{"children": []}]}', '{"children": [{}]}'),
        (DRAFT_4, "1.5", "1"),
        (ZOD, '{"a": ["x", 1]}', '{"a": ["x", 2]}'),
        (Owner.model_json_schema(), '{"pet": {"kind": "cat"}}', '{"pet": {"kind": "dog"}}'),
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, "-5", str(2**53)),
        ({"type": "string", "pattern": r"^[\w-.]+$"}, '"a-.b"', '"a b"'),
        ({"type": "integer", "format": "int32", "$defs": {"unused": UNIQUE}}, "1", '"1"'),
        ({"properties": {"not": {"const": {"if": 1}}}}, '{"not": {"if": 1}}', '{"not": {}}'),
        ({"type": "array", "x-guidance": {"whitespace_flexible": True}}, "[1, 2]", "[1,  2]"),
    ],
    ids=[
        "required",
        "recursive",
        "draft4",
        "zod",
        "pydantic",
        "safe",
        "dash",
        "inert",
        "keywords",
        "whitespace",
    ],
)
async def test_what_the_grammar_enforces(api, schema, good, bad):
    api.backend.replies = [good]
    reply = chat_reply(await api.chat(response_format=json_schema(schema, strict=True)))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (good, "stop")
    assert (api.allows(good), api.allows(bad)) == (True, False)
    assert await api.outcomes() == {"verified": 1}


def nested(schema):
    return {"properties": {"a": schema}}


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "integer", "minimum": 10**18}, "minimum", str(10**18), "1"),
        (UNIQUE, "uniqueItems", "[1, 2]", "[1, 1]"),
        ({"type": "integer", "not": {"const": 1}}, "not", "2", "1"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern", '"b"', '"a"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", "1.5", "1"),
        (
            {"type": "object", "dependentRequired": {"x": ["y"]}},
            "dependentRequired",
            "{}",
            '{"x": 1}',
        ),
        ({"type": "array", "contains": {"const": 1}}, "contains", "[1]", "[2]"),
    ],
)
async def test_what_only_verification_enforces(api, schema, keyword, good, bad):
    good, bad = f'{{"a": {good}}}', f'{{"a": {bad}}}'
    refusal = error_reply(
        await api.chat(response_format=json_schema(nested(schema), strict=True)), 400
    )
    assert f"'{keyword}' at $.properties.a cannot be enforced" in refusal.message

    api.backend.replies = [good, bad]
    chat_reply(await api.chat(response_format=json_schema(nested(schema))))
    assert api.allows(good)
    assert not api.allows('{"a": true}')
    error = error_reply(await api.chat(response_format=json_schema(nested(schema))), 422)
    assert f"'{keyword}' at $.a" in error.message
    assert await api.outcomes() == {"verified": 1, "resampled": 2, "failed": 1}


async def test_only_the_failed_choice_is_resampled_and_with_a_new_seed(api):
    api.backend.replies = ["[1,1]", "[2]", "[3]"]
    reply = chat_reply(await api.chat(response_format=json_schema(UNIQUE), n=2, seed=10))
    assert [choice.message.content for choice in reply.choices] == ["[3]", "[2]"]
    assert [request.sampling.seed for request in api.backend.requests] == [10, 11, 12]
    assert reply.usage.completion_tokens == 8


async def test_greedy_output_is_not_resampled(api):
    api.backend.replies = ["[1,1]"]
    error_reply(await api.chat(response_format=json_schema(UNIQUE), temperature=0), 422)
    assert len(api.backend.requests) == 1


async def test_a_stream_that_breaks_its_schema_ends_in_an_error(api):
    api.backend.replies = ["[1,1]"]
    response = await api.chat(response_format=json_schema(UNIQUE), stream=True)
    *chunks, last = map(json.loads, sse_data(response))
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert "uniqueItems" in error_object(last).message


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"response_format": {"type": "json_object"}}, "[]"),
        ({"response_format": {"type": "json_object"}}, '{"a": 1e999}'),
        ({"response_format": {"type": "json_object"}, "stop": "x"}, '{"x": 1}'),
        ({"guided_json": {"type": "string", "format": "date"}}, '"2026-02-30"'),
        ({"guided_regex": "[0-9]{3}"}, "12"),
        ({"guided_choice": ["yes", "no"]}, "yes!"),
        ({"guided_grammar": 'root ::= "a" "b"+'}, "a"),
    ],
)
async def test_an_engine_that_ignores_the_grammar_is_caught(api, fields, output):
    api.backend.replies = [output]
    assert error_reply(await api.chat(**fields), 422).code == "constraint_not_satisfied"
    assert error_reply(await api.complete(**fields), 422).code == "constraint_not_satisfied"


async def test_output_that_is_truncated_finishes_with_length_and_is_not_verified(api):
    reply = chat_reply(await api.chat(response_format=json_schema(TREE), max_tokens=3))
    assert (reply.choices[0].finish_reason, await api.outcomes()) == ("length", {})


@pytest.mark.parametrize("deprecated", [False, True])
@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "null"}, "null", "1"),
        ("json", '{"type": "null"}', "null", "1"),
        ("regex", r"\d+/é\n", "12/é\n", "12/"),
        ("choice", ["a/b", 'say "no"', "🦜"], "🦜", "a"),
        ("grammar", 'root ::= "x" ("," "x")*', "x,x", "x,"),
        ("grammar", 'start: TEXT "!"\nTEXT: /[a-z]+/', "hi!", "hi"),
    ],
)
async def test_vllm_style_constraints_are_enforced(api, deprecated, kind, value, good, bad):
    api.backend.replies = [good]
    fields = {f"guided_{kind}": value} if deprecated else {"structured_outputs": {kind: value}}
    assert chat_reply(await api.chat(**fields)).choices[0].message.content == good
    assert (api.allows(good), api.allows(bad)) == (True, False)


def doubling(levels):
    refs = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": refs | {f"d{levels}": {}}}


def deep(levels):
    return {"oneOf": [deep(levels - 1), {"const": levels}]} if levels else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (nested({"type": "string", "pattern": "("}), "at $.properties.a.pattern"),
        (nested({"type": "text"}), "at $.properties.a.type"),
        (nested({"$ref": "#/$defs/missing"}), "at $.properties.a.$ref"),
        ({"properties": {"a b": {"minimum": "1"}}}, "at $.properties['a b'].minimum"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"description": "x" * 2**21}, "above the limit"),
        ({"$ref": "#"}, "cannot be used"),
        (deep(60), "nested more than"),
        (doubling(40), "expand too far"),
    ],
    ids=["pattern", "type", "ref", "quoted", "empty", "large", "circular", "deep", "exponential"],
)
async def test_a_bad_schema_is_refused_before_any_token(api, schema, message):
    error = error_reply(await api.chat(response_format=json_schema(schema), stream=True), 400)
    assert (error.param, api.backend.requests) == ("response_format", [])
    assert message in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"json": ""}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_grammar": ""}, "guided_grammar"),
        ({"guided_grammar": "start: missing"}, "guided_grammar"),
        ({"guided_grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'}, "guided_grammar"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
    ],
)
async def test_a_bad_constraint_is_named(api, fields, param):
    assert error_reply(await api.chat(**fields), 400).param == param


@pytest.mark.parametrize("size", [1, 20_000])
def test_a_schema_is_compiled_once(api, size):
    model, source = api.registry.get("toy"), json.dumps({"description": "x" * size})
    assert model.compile(OutputFormat("json", source, "p")) is model.compile(
        OutputFormat("json", source, "p")
    )


async def test_thousands_of_choices(api):
    api.backend.replies = ["label 2999"]
    chat_reply(await api.chat(guided_choice=["", *(f"label {n}" for n in range(3000))]))
    assert (api.allows("label 2999"), api.allows(""), api.allows("label 3000")) == (
        True,
        True,
        False,
    )


async def test_a_violation_deep_in_a_recursive_union_is_rejected_without_exploring_it(api):
    kinds = [
        {"properties": {"kind": {"const": n}, "a": {"$ref": "#"}}, "type": "object"}
        for n in range(5)
    ]
    api.backend.replies = ['{"kind": 4, "a": ' * 30 + "[1, 1]" + "}" * 30]
    response = await api.chat(guided_json={"anyOf": [*kinds, UNIQUE]}, temperature=0)
    assert "too deep to say where" in error_reply(response, 422).message


@pytest.mark.parametrize("shown", [True, False])
async def test_the_schema_is_shown_to_the_model_unless_turned_off(shown):
    api = Api(prompt_options=None if shown else PromptOptions(schema_in_prompt=False))
    schema = json_schema({"description": "In upper case<|end|>"}, description="A shout")
    await api.chat(response_format=schema, max_tokens=1)
    assert ("In upper case" in api.prompt, "A shout" in api.prompt) == (shown, shown)
    assert api.sent.prompt.count(END) == 1 + shown


async def test_a_constrained_reply_can_end_with_any_of_the_models_end_tokens():
    api = Api(toy_card(end_tokens=[END, START]))
    await api.chat(guided_regex="[0-9]+")
    assert (api.allows("1<|start|>"), api.allows("<|start|>")) == (True, False)
