"""Arguments come through each family's template, grammar and parser unchanged."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.formats.families import source_of
from tests.formats.reference import Model, Turn, tool
from tests.formats.test_families import each_family, model_of

STRING = {"type": "string"}
FILE = "def f():\n\tif a < b:\n        return \"<p class='x'>\\n</p>\"  # é 🦜\n\n"
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "label": STRING}}
TRAPS = {
    "a number's text": (STRING, ["02134", "1e5", "-0", "1.10"]),
    "a literal's text": (STRING, ["true", "null", "None", "[1]", '{"a": 1}', '"a"']),
    "a file": (STRING, [FILE, "  padded  ", "\nline\n", ""]),
    "booleans": ({"type": "boolean"}, [True, False]),
    "a union": ({"type": ["integer", "null"]}, [7, None]),
    "an optional string": ({"anyOf": [STRING, {"type": "null"}]}, ["a", "7"]),
    "an enum": ({"enum": ["1", "two words", 3]}, ["1", "two words", 3]),
    "an array": ({"type": "array", "items": STRING}, [[], ["02134", "it's", "a, b"]]),
    "a reference": ({"$ref": "#/$defs/point"}, [{"x": -1.5, "label": "true"}]),
    "nesting": ({"type": "array", "items": {"$ref": "#/$defs/point"}}, [[{"x": 1}, {"x": 2}]]),
}
# MiniMax M3's template leaves out a null. Llama 4's quotes every value, and escapes nothing.
LOST_BY_TEMPLATES = [
    ("MiniMax M3", "a union", None),
    ("Llama 4", "an enum", 3),
    ("Llama 4", "a file", FILE),
]


async def assert_survives(model, schema, arguments):
    """The scripted backend sends each byte by itself, so this also cuts the call at every byte."""
    tools = [tool("f", **schema)]
    turn = Turn(calls=(("f", arguments),))
    text = model.writes(turn, [tool("f", {})])
    reply = await model.answers(text, tools=tools)
    # Comparing JSON text tells `true` from `1`, which Python's equality does not.
    assert json.dumps(reply, sort_keys=True) == json.dumps(turn, sort_keys=True), text
    assert model.api.allows(text), text


@each_family
@pytest.mark.parametrize("trap", TRAPS)
async def test_the_schema_gives_a_value_its_type(family, trap):
    schema, values = TRAPS[trap]
    parameters = {"properties": {"v": schema, "w": STRING}, "$defs": {"point": POINT}}
    for value in values:
        if (family.name, trap, value) in LOST_BY_TEMPLATES:
            continue
        await assert_survives(model_of(family), parameters, {"v": value})
        await assert_survives(model_of(family), parameters, {"v": value, "w": "x"})


async def test_llama_4s_strings_have_pythons_escapes():
    model, tools = Model(source_of("Llama 4")), [tool("f", {"v": STRING})]
    for written in (repr(FILE), json.dumps(FILE)):
        assert (await model.answers(f"[f(v={written})]", tools=tools)).calls == (
            ("f", {"v": FILE}),
        )
    assert model.api.allows(f"[f(v={json.dumps(FILE)})]")


@pytest.mark.parametrize(
    ("family", "closer"),
    [
        ("Qwen3-Coder", "\n</parameter>\n"),
        ("Qwen3-Coder", "\n</parameter>\n</function>\n"),
        ("GLM 4.7", "</arg_value>"),
        ("MiniMax M2", "</parameter>\n</invoke>"),
        ("DeepSeek V3.2", "</｜DSML｜parameter>"),  # noqa: RUF001
        ("Gemma 4", '<|"|>'),
        ("Qwen3", "</tool_call>"),
    ],
)
async def test_a_value_that_holds_its_own_closer_is_whole_or_an_error(family, closer):
    model, tools = Model(source_of(family)), [tool("f", {"v": STRING})]
    arguments = {"v": f"before{closer}after"}
    model.api.backend.replies = [model.writes(Turn(calls=(("f", arguments),)), tools)]
    reply = await model.api.chat(tools=tools, reasoning_effort="high")
    if reply.status_code != 422:
        (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == arguments


@pytest.mark.parametrize("spacing", ["\n\n", "\n    ", ""])
@pytest.mark.parametrize("family", ["Qwen3-Coder", "MiniMax M2"])
async def test_a_string_ends_at_its_closer_however_the_next_tag_is_spaced(family, spacing):
    model, tools = Model(source_of(family)), [tool("f", {"a": STRING, "b": STRING}, ["a", "b"])]
    turn = Turn(calls=(("f", {"a": "y", "b": "z"}),))
    text = model.writes(turn, tools).replace("</parameter>\n", "</parameter>" + spacing)
    assert (await model.answers(text, tools=tools), model.api.allows(text)) == (turn, True)


@each_family
async def test_a_free_key_may_hold_a_space(family):
    schema = {"properties": {"v": {"type": "object", "additionalProperties": STRING}}}
    await assert_survives(model_of(family), schema, {"v": {"First Name": "Ada"}})


@each_family
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {}, "allOf": [{"properties": {"a": STRING}}, {"properties": {"b": STRING}}]},
        {"properties": {}, "patternProperties": {"^[ab]$": STRING}},
    ],
    ids=["allOf", "patternProperties"],
)
async def test_a_type_may_be_given_indirectly(family, schema):
    await assert_survives(model_of(family), schema, {"a": "12", "b": "true"})


TEXT = st.lists(st.sampled_from([*"a1 \n\t\"'\\<>/{}[](),=:é🦜", "true", "null"]), max_size=6).map(
    "".join
)
KEYS = st.sampled_from(["a", "b_2", "name", "type", "Zip"])
SCALARS = st.sampled_from(
    [
        (STRING, TEXT),
        ({"type": "integer"}, st.integers(-(10**12), 10**12)),
        ({"type": "number"}, st.sampled_from([0.5, -12.25, 3])),
        ({"type": "boolean"}, st.booleans()),
        ({"type": "string", "enum": ["on", "0"]}, st.sampled_from(["on", "0"])),
    ]
)


def _array(item):
    return {"type": "array", "items": item[0]}, st.lists(item[1], max_size=3)


@st.composite
def _object(draw, members):
    """Each strategy here draws a schema together with a strategy for its values."""
    drawn = draw(st.dictionaries(KEYS, members, min_size=1, max_size=3))
    keys = list(drawn)
    required = keys[: draw(st.integers(1, len(keys)))]
    schema = {"type": "object", "properties": {k: drawn[k][0] for k in keys}, "required": required}
    return schema, st.integers(len(required), len(keys)).flatmap(
        lambda count: st.tuples(*(drawn[key][1] for key in keys[:count])).map(
            lambda values: dict(zip(keys, values, strict=False))
        )
    )


SCHEMAS = _object(st.recursive(SCALARS, lambda of: of.map(_array) | _object(of), max_leaves=4))


@each_family
@settings(max_examples=25)
@given(SCHEMAS, st.data())
async def test_random_schemas_and_values_round_trip(family, drawn, data):
    schema, values = drawn
    arguments = data.draw(values)
    if family.name == "Llama 4":
        assume(not any(isinstance(v, str) and {"\\", '"'} & set(v) for v in arguments.values()))
    await assert_survives(model_of(family), schema, arguments)
