"""Each stream parser gives one result, however its input is cut."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmserve.chat.reasoning import ReasoningParser, Thinking
from llmserve.chat.tools import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from llmserve.decoding.call_parser import CallArguments, CallName, CallParser, Content
from llmserve.protocol.errors import OutputRejected

FORMATS = st.sampled_from([HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS])
CUTS = st.sets(st.integers(0, 120), max_size=12) | st.just(range(400))
NAMES = ["f", "f2"]
AWKWARD = st.lists(
    st.sampled_from(['"', "\\", "{", "}", "</tool_call>", " ", "é"]), max_size=4
).map("".join)
ARGUMENTS = st.dictionaries(AWKWARD, AWKWARD | st.just({"a": [{}]}), max_size=2).map(json.dumps)


def cut(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


def parsed(form, pieces, *, after_text=True, truncated=False):
    parser = CallParser(form, NAMES, after_text=after_text)
    found = [found for piece in pieces for found in parser.feed(piece)]
    found += parser.finish(truncated=truncated)
    return [(kind, "".join(each[0] for each in run)) for kind, run in groupby(found, type)]


def outcome(*args, **kwargs):
    try:
        return parsed(*args, **kwargs)
    except OutputRejected:
        return "malformed"


@given(
    FORMATS, st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), min_size=1, max_size=3), CUTS
)
def test_calls_come_back_as_they_were_written(form, calls, cuts):
    preamble = "Let me <see>. \n" if form.trigger else ""
    expected = [(Content, "Let me <see>.")] if preamble else []
    for name, arguments in calls:
        expected += [(CallName, name), (CallArguments, arguments)]
    assert parsed(form, cut(preamble + form.spell(calls), cuts)) == expected


@given(FORMATS, st.data(), CUTS, st.booleans(), st.booleans())
def test_any_text_has_one_reading(form, data, cuts, after_text, truncated):
    parts = [form.opening, form.opening[:4], form.middle, form.between, form.closing]
    words = st.sampled_from(
        [*parts, form.opening + "f" + form.middle, "f", "{}", "{", '"', " ", "\\"]
    )
    text = "".join(data.draw(st.lists(words, max_size=7)))
    options = {"after_text": after_text, "truncated": truncated}
    assert outcome(form, cut(text, cuts), **options) == outcome(form, [text], **options)


@pytest.mark.parametrize(
    ("form", "text"), [(HERMES, "a <tool_cal \n"), (LLAMA3, '{"name": "Bob"}'), (LLAMA3, ' {"na')]
)
def test_what_only_looks_like_a_call_is_text(form, text):
    assert parsed(form, text) == [(Content, text)]


def test_whitespace_in_the_format_is_free():
    text = '<tool_call> { "name":"f",\n"arguments" : {"a": 1} }</tool_call>\n'
    assert parsed(HERMES, text) == [(CallName, "f"), (CallArguments, '{"a": 1}')]


@pytest.mark.parametrize("call", [("g", "{}"), ("f", "[]"), ("f", "{"), ("f", "{}}")])
def test_a_malformed_call_is_rejected(call):
    assert outcome(HERMES, HERMES.spell([call])) == "malformed"


def split(pieces, begun):
    splitter = ReasoningParser(Thinking("<think>", "</think>", begun))
    thoughts, replies = zip(*map(splitter.feed, pieces), splitter.flush(), strict=True)
    return "".join(thoughts), "".join(replies)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "\n", "a", " "]), max_size=8),
    CUTS,
    st.booleans(),
)
def test_any_text_splits_one_way(words, cuts, begun):
    text = "".join(words)
    assert split(cut(text, cuts), begun) == split([text], begun)


@pytest.mark.parametrize(
    ("text", "begun", "expected"),
    [
        ("<think>\na\nb\n</think>\n\nc\n", False, ("a\nb", "c\n")),
        ("a</think>c</think>", True, ("a", "c</think>")),
        ("c <think>", False, ("", "c <think>")),
        ("<think>a</thi", False, ("a</thi", "")),
    ],
)
def test_thought_and_reply(text, begun, expected):
    assert split(text, begun) == expected
