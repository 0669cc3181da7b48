"""A custom tool's input comes through each family's format unchanged, and keeps to its grammar."""

import json
import random

import pytest

from llmserve.constraints.input_grammar import with_trailing_ignored
from tests.formats.families import FAMILIES
from tests.formats.reference import QUESTION, WEATHER, Turn, tool
from tests.formats.test_families import each_family, model_of
from tests.formats.test_values import FILE
from tests.replies import error_reply
from tests.unit.test_custom_tools import acceptor

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "file " name LF line*  // A comment.
    | "drop " name LF
name: /.+/
line: ("+" | "-") /.*/ LF -> changed
%import common.LF
"""
LISTS = r"""
?start: "[" [start ("," start)*] "]" | ESCAPED_STRING | INT | start "<" INT
%import common (ESCAPED_STRING, INT, WS)
%ignore WS
"""
WORDS = r"""
start: (WORD | "'" TEXT "'" | "\\" ("\t".."\r")){1,3} "\"X"i?
WORD: /[a-z]+;/
TEXT: /(?s:[^'].)/
%ignore / +/
"""
NOTES = r"""
start: /[0-9]+\n/+ "note " /(?s).*/
"""
# Each grammar has texts that it matches, from which the others are made.
SAMPLES = {
    EDITS: ['BEGIN\nfile a"b\n+x = "\\n"\t<é>\n-\ndrop \\\nEND\n', "BEGIN\ndrop \x01\nEND"],
    LISTS: ['[1,\n "a\\"\n<", [ ]\t]\n', '"\\\\"\n<\n2', "[[7]]"],
    WORDS: ["ab;  '\"\n' \\\t\"x", "\\\n z;"],
    NOTES: ['1\n2\nnote a"\n<', "3\nnote "],
}
PIECES = [*'"\\\n\t <>/[],)}n1+é\x1f', '"}', '")', "END"]
# These cover JSON, Python's strings, and raw strings with each kind of closer.
_KINDS = {"Qwen3", "Llama 4", "Qwen3-Coder", "GLM 4.7", "Gemma 4", "MiniMax M3", "DeepSeek V4"}
KINDS = [family for family in FAMILIES if family.name in _KINDS]
each_kind = pytest.mark.parametrize("family", KINDS, ids=str)


def custom(definition=None, syntax="lark"):
    output_format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "f"} | ({"format": output_format} if definition else {})


def written(model, text, name="f"):
    """Returns a call to a custom tool as the model's own template writes it."""
    tools = [tool(name, {"input": {"type": "string"}})]
    marked = model.writes(Turn(calls=((name, {"input": "MARK"}),)), tools)
    if 'input="MARK"' in marked:  # Llama 4's template forgets to escape what its model does.
        return marked.replace('"MARK"', json.dumps(text, ensure_ascii=False))
    return model.writes(Turn(calls=((name, {"input": text}),)), tools)


async def respond(model, custom_tool, text, **fields):
    model.api.backend.replies = [written(model, text, custom_tool["name"])]
    tools = [{"type": "function", **WEATHER["function"]}, custom_tool]
    return await model.api.respond(tools=tools, reasoning={"effort": "high"}, **fields)


async def assert_enforced(model, custom_tool, good, bad):
    for text in [*good, *bad]:
        response = await respond(model, custom_tool, text)
        if text in good:
            assert response.status_code == 200, response.text
            call = response.json()["output"][-1]
            assert (call["type"], call["input"]) == ("custom_tool_call", text)
        else:
            assert error_reply(response, 422).param == "tools[1].format"
        assert model.api.allows(*model.api.backend.replies) == (text in good), text


@each_family
async def test_free_form_input_is_unchanged_and_goes_back_into_the_prompt(family):
    model = model_of(family)
    await assert_enforced(model, custom(), [FILE, "", '{"a": 1}'], [])
    call = {"type": "custom_tool_call", "call_id": "call00000", "name": "f", "input": "1 < 2"}
    result = {"type": "custom_tool_call_output", "call_id": "call00000", "output": "Yes"}
    await respond(model, custom(), "", input=[QUESTION, call, result])
    prompt = model.api.prompt
    as_function = call | {"type": "function_call", "arguments": '{"input": "1 < 2"}'}
    await respond(model, custom(), "", input=[QUESTION, as_function, result])
    assert "1 < 2" in prompt
    assert prompt == model.api.prompt


@pytest.mark.parametrize(
    ("family", "markers"),
    [*((f, "special") for f in FAMILIES), *((f, "ordinary") for f in KINDS)],
    ids=str,
)
async def test_a_grammar_is_enforced_and_verified(family, markers):
    model = model_of(family, markers)
    await assert_enforced(model, custom(EDITS), SAMPLES[EDITS][:1], ["BEGIN\nfile a\nx\nEND"])
    await assert_enforced(model, custom(LISTS), SAMPLES[LISTS][:1], ["[[1]"])
    # The line break that pads a closing tag is not the one that this asks for.
    await assert_enforced(model, custom(r'\d+"/\n', "regex"), ['12"/\n'], ['12"/'])


def mutated(text, rng):
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.randint(0, 1) :]
    return text


@each_kind
@pytest.mark.parametrize("grammar", SAMPLES, ids=["edits", "lists", "words", "notes"])
async def test_a_call_is_allowed_exactly_if_the_clients_grammar_matches_its_input(family, grammar):
    model, rng, verdicts = model_of(family), random.Random(0), []
    named = {"type": "custom", "name": "f"}
    assert (
        await respond(model, custom(grammar), SAMPLES[grammar][0], tool_choice=named)
    ).is_success
    vocabulary = model.api.backend.vocabulary
    by_client = acceptor(with_trailing_ignored(grammar))
    by_reply = acceptor(model.api.sent.grammar, vocabulary)
    for text in (mutated(rng.choice(SAMPLES[grammar]), rng) for _ in range(100)):
        verdicts.append(by_client(text))
        assert by_reply(written(model, text)) == verdicts[-1], text
    assert set(verdicts) == {True, False}


@each_kind
async def test_a_grammar_that_matches_anything_cannot_leave_its_string(family):
    model, named = model_of(family), {"type": "custom", "name": "f"}
    await respond(model, custom("(?s).*", "regex"), "", tool_choice=named)
    assert model.api.allows(written(model, 'a"\\'))
    before, after = written(model, "MARK").split("MARK")
    assert not model.api.allows(f"{before}a{after}b{after}")
    second = model.writes(Turn(calls=(("f", {"input": "a", "z": "b"}),)), [tool("f", {})])
    assert not model.api.allows(second)


@each_kind
async def test_a_recursive_grammar_whose_lexeme_would_take_the_closer_is_refused(family):
    grammar = 'start: "(" start ")" | /[^()]+/'
    error = error_reply(await respond(model_of(family), custom(grammar), "a"), 400)
    assert (error.param, error.code) == ("tools[1].format", "unsupported_parameter")
    assert "recursive" in error.message
