"""Tests the schemas that real clients send, against the real grammar."""

import json
import random
import re
import sys

import jsonschema_rs
import pytest

from llmserve.constraints.look_around import without_look_around
from llmserve.constraints.mending import mended
from tests.replies import chat_reply, error_reply, response_reply
from tests.unit.client_schemas import DECIMAL, EMAIL, FAULTY_PROPERTIES, FAULTY_ROOTS, INT64
from tests.unit.conftest import Api
from tests.unit.toys import hermes, json_schema, toy_card

STARS = {"type": "integer", "minimum": 1, "maximum": 5}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def string(pattern):
    return {"type": "string", "pattern": pattern}


def function(name, parameters, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **rest}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "unwritable", "unverified"),
    [
        (DECIMAL, "-1.50", "cheap", "+."),
        (EMAIL, "a.b@c.de", "nobody", "a..b@c.de"),
        (string(r"^(?=.*\d)(?=.*[()])[a-z\d()]{3,}$"), "a1(", "a1", "abc"),
        (string(r"^[a-z-]+(?<!-)$"), "a-b", "A", "a-"),
        (string(r"^(?:(?!a(b|c))[a-c])+$"), "cba", "d", "ab"),
        (string(r"\bcat\b"), "a cat", "a dog", "cats"),
        (string(r"^([ab])-\1$"), "a-a", "c-c", "a-b"),
    ],
)
async def test_look_around_is_verified_and_the_rest_is_enforced(
    api, schema, good, unwritable, unverified, strict
):
    api.backend.replies = [json.dumps(good), json.dumps(unverified)]
    fields = {"response_format": json_schema(schema, strict=strict), "temperature": 0}
    chat_reply(await api.chat(**fields))
    assert (api.allows(json.dumps(good)), api.allows(json.dumps(unwritable))) == (True, False)
    error_reply(await api.chat(**fields), 422)


def test_a_pattern_without_look_around_matches_all_that_it_did():
    generator = random.Random(0)
    atoms = ["a", "b", "[(b]", r"\(", "^", "$", r"\b", "(?<!a)", "(?<=b)", "(?=a)?", r"(a|b)\1"]

    def pattern(depth):
        if not depth or generator.random() < 0.3:
            return generator.choice(atoms)
        form = generator.choice(["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?={}){}", "(?!{}){}"])
        return form.format(pattern(depth - 1), pattern(depth - 1))

    for _ in range(500):
        wider = without_look_around(given := pattern(3))
        assert not re.search(r"\(\?<?[=!]|\\[b1]", wider)
        for text in ("".join(generator.choices("ab(", k=size % 5)) for size in range(20)):
            assert re.search(wider, text) or not re.search(given, text), (given, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INT64, [-(2**63), 2**63 - 1], [-(2**63) - 1, 2**63]),
        (INT64 | {"type": ["integer", "null"]}, [-(2**63), 2**63 - 1, None], [2**63]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [2**64 - 1], [-1, 2**64]),
        ({"type": "number", "minimum": 0, "maximum": sys.float_info.max}, [1.5], [-1]),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, [1.5], [10**39]),
        ({"type": "string", "minLength": 1, "maxLength": 2**63 - 1}, ["a"], [""]),
        ({"type": "array", "minItems": 1, "maxItems": 2**31 - 1}, [[1]], [[]]),
    ],
)
async def test_the_limits_of_a_machine_type_are_held_under_strict(api, schema, good, bad):
    fields = {"response_format": json_schema(record(a=schema, stars=STARS), strict=True)}
    for value in [*good, *bad]:
        api.backend.replies = [text := json.dumps({"a": value, "stars": 5})]
        assert (await api.chat(**fields)).status_code == (200 if value in good else 422), value
        assert api.allows(text) or value in bad
        assert not api.allows(json.dumps({"a": value, "stars": 6}))


async def test_completions_and_responses_take_these_schemas_too(api):
    schema = record(count=INT64, price=DECIMAL, stars=STARS)
    api.backend.replies = [text := '{"count": 1, "price": "1.5", "stars": 5}']
    assert (await api.complete(guided_json=schema, max_tokens=99)).status_code == 200
    assert (api.allows(text), api.allows(text.replace("5}", "6}"))) == (True, False)
    given = {"type": "json_schema", "name": "a", "schema": schema, "strict": True}
    assert response_reply(await api.respond(text={"format": given})).output_text == text


@pytest.mark.parametrize(
    ("awkward", "keyword", "value"),
    [
        ({"type": "number", "minimum": 1e-300}, "minimum", 1),
        ({"type": "integer", "minimum": 10**18}, "minimum", 10**18),
        ({"type": "array", "minItems": 2**31}, "minItems", []),
        ({"type": "object", "patternProperties": {"^(?!a)": {}}}, "patternProperties", {}),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, "minProperties", 1),
    ],
)
async def test_an_awkward_keyword_relaxes_only_itself(api, awkward, keyword, value):
    others = {
        "stars": (STARS, 5, 0),
        "even": ({"type": "integer", "multipleOf": 2}, 2, 3),
        "code": ({"type": "string", "maxLength": 2, "pattern": "^a+$"}, "aa", "aaa"),
        "list": ({"type": "array", "minItems": 1}, [1], []),
        "map": ({"type": "object", "minProperties": 1}, {"a": 1}, {}),
        "keys": ({"patternProperties": {"^a": {"type": "null"}}}, {"a": None}, {"a": 1}),
    }
    schema = record(**{name: node for name, (node, _, _) in others.items()}, odd=awkward)
    good = {name: given for name, (_, given, _) in others.items()} | {"odd": value}
    await api.chat(response_format=json_schema(schema))
    assert api.allows(json.dumps(good))
    for name, (_, _, bad) in others.items():
        assert not api.allows(json.dumps(good | {name: bad})), name
    error = error_reply(await api.chat(response_format=json_schema(schema, strict=True)), 400)
    assert f"'{keyword}' at $.properties.odd cannot be enforced" in error.message


@pytest.mark.parametrize("node", [node for node in FAULTY_PROPERTIES if node is not True], ids=str)
async def test_a_faulty_property_leaves_the_rest_of_its_tool_enforced(api, node):
    schema = {"type": "object", "properties": {"stars": STARS, "a": node}, "required": ["stars"]}
    chat_reply(await api.chat(tools=[function("f", schema)]))
    assert not api.allows(hermes(("f", '{"stars": 6}')))
    assert any(api.allows(hermes(("f", f'{{"stars": 5{a}}}'))) for a in ("", ', "a": "x"'))
    error = error_reply(await api.chat(tools=[function("f", schema, strict=True)]), 400)
    assert error.param == "tools[0].function.parameters"


@pytest.mark.parametrize("schema", FAULTY_ROOTS, ids=str)
async def test_one_faulty_tool_does_not_fail_the_others(schema):
    api = Api(toy_card(context_length=9000))
    tools = [function(f"good{n}", record(stars=STARS)) for n in range(20)]
    api.backend.replies = [call := hermes(("good7", '{"stars": 5}'))]
    chat_reply(await api.chat(tools=[*tools, function("faulty", schema)]))
    assert (api.allows(call), api.allows(call.replace("5", "6"))) == (True, False)
    flat = {"type": "function", "name": "faulty", "parameters": schema}
    api.backend.replies = ["Hello"]
    response_reply(await api.respond(tools=[flat]))


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        ({"type": "INTEGER", "maximum": 5, "minimum": "1"}, 0, 6),
        ({"type": "array", "items": "str"}, ["a"], [1]),
        ({"$ref": "#/$defs/missing", "type": "string"}, "a", 1),
        ({"type": "dict", "properties": {"b": {"required": True}}}, {"b": 1}, {}),
        ({"type": "float", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 7, "a"),
    ],
)
async def test_a_faulty_tool_is_held_to_what_makes_sense(api, node, good, bad):
    for value, stars, status in [(good, 5, 200), (bad, 5, 422), (good, 6, 422)]:
        api.backend.replies = [call := hermes(("f", json.dumps({"a": value, "stars": stars})))]
        response = await api.chat(tools=[function("f", record(a=node, stars=STARS))])
        assert (response.status_code, api.allows(call)) == (status, status == 200)


async def test_arguments_that_are_not_an_object_are_still_refused(api):
    error = error_reply(await api.chat(tools=[function("f", {"type": "string"})]), 400)
    assert "must describe an object" in error.message


def test_any_object_is_mended_into_a_valid_schema():
    generator = random.Random(0)
    keywords = "type properties required items prefixItems anyOf not enum const $ref $defs $id"
    keywords += " pattern minimum exclusiveMinimum dependencies additionalProperties $schema"
    atoms = [None, True, 1, -1.5, "string", "(", "#", "#/$defs/type", "#/const", [], {}]

    def value(depth):
        if not depth or generator.random() < 0.3:
            return generator.choice(atoms)
        return node(depth - 1) if generator.random() < 0.7 else [value(depth - 1), value(0)]

    def node(depth):
        return {name: value(depth) for name in generator.sample(keywords.split(), 3)}

    for _ in range(500):
        text = json.dumps(node(3))
        assert jsonschema_rs.meta.is_valid(mended(json.loads(text))), text
