"""Tests constraints on a backend that takes only a plain schema, regex, choice or GBNF."""

import json

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmserve.constraints.portable_schema import PortableSchemas
from llmserve.protocol.card import ALL_FEATURES
from llmserve.protocol.errors import InvalidRequest
from tests.formats.corpus import qwen3
from tests.replies import chat_reply, error_reply
from tests.unit.conftest import Api
from tests.unit.toys import json_schema, toy_card

TREE = {
    "type": "object",
    "properties": {"below": {"type": "array", "items": {"$ref": "#"}}, "n": {"$ref": "#/$defs/n"}},
    "$defs": {"n": {"type": "integer"}},
}
NAMED = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "$defs": {"n": {"enum": ["x"]}},
}


def guided_api(card=toy_card):
    return Api(card(features=ALL_FEATURES - {"grammar"}))


def tool(name, parameters, **rest):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **rest}}


def portable(schema, strict=False):
    schemas = PortableSchemas()
    return schemas.add(schema, "p", strict=strict) | {"$defs": schemas.definitions}


async def test_tools_keep_their_own_references_inside_one_schema():
    api = guided_api()
    api.backend.replies = [
        '[{"name": "b", "arguments": {"n": "x"}}, {"name": "a", "arguments": {}}]'
    ]
    reply = chat_reply(
        await api.chat(tools=[tool("a", TREE), tool("b", NAMED)], tool_choice="required")
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["b", "a"]
    allows = jsonschema_rs.validator_for(json.loads(api.sent.guide.source)).is_valid
    assert allows([{"name": "a", "arguments": {"below": [{"n": 1}]}}])
    assert not allows([{"name": "a", "arguments": {"below": [{"n": "x"}]}}])
    assert not allows([{"name": "b", "arguments": {"n": 1}}])
    assert not allows([])


async def test_with_tools_a_reply_is_a_call_or_an_answer():
    api = guided_api()
    api.backend.replies = ['{"name": "a", "arguments": {}}', '{"n": "x"}']
    fields = {"tools": [tool("a", TREE)], "response_format": json_schema(NAMED)}
    for reason in ("tool_calls", "stop"):
        reply = chat_reply(await api.chat(**fields, parallel_tool_calls=False))
        assert reply.choices[0].finish_reason == reason
    allows = jsonschema_rs.validator_for(json.loads(api.sent.guide.source)).is_valid
    assert all(allows(json.loads(text)) for text in api.backend.replies)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [tool("a", TREE, strict=True)]}, "tools[0].function.strict"),
        ({"tools": [tool("a", TREE)], "guided_regex": "a"}, "guided_regex"),
        ({"guided_grammar": 'start: "a"'}, "guided_grammar"),
        ({"guided_regex": "a", "reasoning_effort": "high"}, "guided_regex"),
        ({"response_format": json_schema({"maximum": 1}, strict=True)}, "response_format"),
    ],
)
async def test_what_a_guide_cannot_enforce_is_refused(fields, param):
    assert error_reply(await guided_api(qwen3).chat(**fields), 400).param == param


async def test_a_guide_turns_off_reasoning_that_was_not_requested():
    api = guided_api(qwen3)
    api.backend.replies = ["<think>"]
    assert chat_reply(await api.chat(guided_regex="<.*")).choices[0].message.content == "<think>"


def _schemas(children):
    keywords = {
        "type": st.sampled_from(["object", "array", "integer", "string"]),
        "enum": st.just([1, "a", {}]),
        "minimum": st.just(1),
        "multipleOf": st.just(2),
        "required": st.sampled_from([["a"], ["b"]]),
        "properties": st.fixed_dictionaries({"a": children | st.just(False)}),
        "patternProperties": st.fixed_dictionaries({"^b": children}),
        "additionalProperties": children | st.booleans(),
        "items": children,
        **dict.fromkeys(
            ["prefixItems", "anyOf", "allOf"], st.lists(children, min_size=1, max_size=2)
        ),
    }
    chosen = st.lists(st.sampled_from(sorted(keywords)), max_size=3)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({n: keywords[n] for n in names}))


_ATOMS = [0, 1, 2, "a", [], {}]
_VALUES = [*_ATOMS, *([a, b] for a in _ATOMS for b in _ATOMS[:4])]
_VALUES += [{key: value} for key in "abc" for value in _ATOMS]


@given(st.recursive(st.just({"type": "integer"}), _schemas, max_leaves=4))
def test_a_portable_schema_is_never_narrower_and_under_strict_is_the_same(schema):
    def accepted(candidate):
        return [jsonschema_rs.is_valid(candidate, value) for value in _VALUES]

    original, rewritten = accepted(schema), accepted(portable(schema))
    assert all(wide or not narrow for narrow, wide in zip(original, rewritten, strict=True))
    try:
        portable(schema, strict=True)
    except InvalidRequest:
        return
    assert original == rewritten
