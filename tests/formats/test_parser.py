"""The reply parser gives one result, however its input is cut, and however wrong that input is."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmserve.chat.formats import known
from llmserve.chat.formats.description import KEY, NAME, OutputSpec, ReplyFormat
from llmserve.chat.formats.history import write_calls
from llmserve.chat.formats.parser import ParsedReply
from llmserve.constraints.constraint import OutputFormat, compile_constraint
from llmserve.protocol.errors import OutputRejected
from llmserve.tokenization.vocabulary import Vocabulary
from tests.formats import corpus
from tests.formats.families import FAMILIES
from tests.unit.toys import ScriptedBackend, hermes, served, toy_card

NAMED_BY_FLAGS = [known.HERMES, known.LLAMA3, known.MISTRAL, known.MISTRAL_ARGS, known.PYTHONIC]
CUTS = st.sets(st.integers(0, 120), max_size=12) | st.just(range(400))
SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}, "o": {"type": "object"}}}
ARGUMENTS = OutputFormat("arguments", json.dumps(SCHEMA), "tools")
TOOLS = dict.fromkeys(["f", "f2"], compile_constraint(ARGUMENTS, Vocabulary(toy_card())))
AWKWARD = st.lists(st.sampled_from([*'"\\{} é)', "</tool_call>"]), max_size=4).map("".join)
VALUES = st.fixed_dictionaries({}, optional={"s": AWKWARD, "o": st.just({"a": [{}, None]})})


def cut(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


def parsed(calls, *pieces):
    return ParsedReply.of(OutputSpec(ReplyFormat(calls), tools=TOOLS), *pieces)


@given(
    st.sampled_from(NAMED_BY_FLAGS),
    st.lists(st.tuples(st.sampled_from(list(TOOLS)), VALUES), min_size=1, max_size=3),
    CUTS,
)
def test_calls_come_back_as_they_were_written(call_format, calls, cuts):
    text = "Let me <see>." if call_format.after_text else ""
    written = write_calls(call_format, [(name, json.dumps(values)) for name, values in calls])
    reply = parsed(call_format, *cut((text and f"{text} \n") + written, cuts))
    assert (reply.content, [(name, json.loads(args)) for name, args in reply.calls]) == (
        text,
        calls,
    )


@cache
def format_of(name):
    card = corpus.card_for(corpus.template(name))
    return served(ScriptedBackend(card)).templates.default.format


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@settings(max_examples=60)
@given(st.data(), CUTS, st.sampled_from(["start", "reasoning", "body"]), st.booleans())
def test_any_text_parses_the_same_in_any_chunks(family, data, cuts, start, truncated):
    reply = format_of(family.template)
    output = OutputSpec(reply, start if reply.reasoning else "body", tools=TOOLS)
    markers = [text.replace(NAME, "f").replace(KEY, "s") for text in reply.patterns()]
    words = st.sampled_from([*markers, *(text[:4] for text in markers), *'sf{"\\ \n<', "{}"])
    text = "".join(data.draw(st.lists(words, max_size=8)))

    def outcome(*pieces):
        try:
            return ParsedReply.of(output, *pieces, truncated=truncated)
        except OutputRejected:
            return "rejected"

    assert outcome(*cut(text, cuts)) == outcome(text)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (known.HERMES, "a <tool_cal \n"),
        (known.LLAMA3, '{"name": "Bob"}'),
        (known.LLAMA3, ' {"na'),
        (known.PYTHONIC, "[g(1), 2]"),
    ],
)
def test_what_only_looks_like_a_call_is_text(call_format, text):
    assert parsed(call_format, *text) == ParsedReply(content=text)


def test_whitespace_in_the_format_is_ignored():
    text = '<tool_call> { "name":"f",\n"arguments" : {"a": 1} }</tool_call>\n'
    assert parsed(known.HERMES, text) == ParsedReply(calls=[("f", '{"a": 1}')])


@pytest.mark.parametrize("call", [("g", "{}"), ("f", "[]"), ("f", "{"), ("f", "{}}")])
def test_a_malformed_call_is_rejected(call):
    with pytest.raises(OutputRejected):
        parsed(known.HERMES, hermes(call))


@pytest.mark.parametrize(
    ("text", "start", "expected"),
    [
        ("<think>\na\nb\n</think>\n\nc\n", "start", ("a\nb", "c\n")),
        ("\n<think>\n\n</think>\n\nc", "start", ("", "c")),
        ("a</think>c</think>", "reasoning", ("a", "c</think>")),
        ("c <think>", "start", ("", "c <think>")),
        ("<think>a</thi", "start", ("a</thi", "")),
    ],
)
def test_reasoning_is_split_from_content(text, start, expected):
    reply = ParsedReply.of(OutputSpec(ReplyFormat(reasoning=known.THINK), start), *text)
    assert (reply.reasoning, reply.content) == expected
