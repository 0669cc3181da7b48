"""Each stream parser gives one result, however its input is chunked."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmserve.chat.reasoning import ReasoningMarkers, ReasoningParser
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


def parsed(tool_format, pieces, *, after_text=True, truncated=False):
    parser = CallParser(tool_format, NAMES, after_text=after_text)
    found = [found for piece in pieces for found in parser.feed(piece)]
    found += parser.finish(truncated=truncated)
    return [(kind, "".join(piece[0] for piece in group)) for kind, group in groupby(found, type)]


def outcome(*args, **kwargs):
    try:
        return parsed(*args, **kwargs)
    except OutputRejected:
        return "malformed"


@given(
    FORMATS, st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), min_size=1, max_size=3), CUTS
)
def test_calls_come_back_as_they_were_written(tool_format, calls, cuts):
    preamble = "Let me <see>. \n" if tool_format.trigger else ""
    expected = [(Content, "Let me <see>.")] if preamble else []
    for name, arguments in calls:
        expected += [(CallName, name), (CallArguments, arguments)]
    assert parsed(tool_format, cut(preamble + tool_format.spell(calls), cuts)) == expected


@given(FORMATS, st.data(), CUTS, st.booleans(), st.booleans())
def test_any_text_parses_the_same_in_any_chunks(tool_format, data, cuts, after_text, truncated):
    parts = [
        tool_format.opening,
        tool_format.opening[:4],
        tool_format.middle,
        tool_format.between,
        tool_format.closing,
    ]
    words = st.sampled_from(
        [*parts, tool_format.opening + "f" + tool_format.middle, "f", "{}", "{", '"', " ", "\\"]
    )
    text = "".join(data.draw(st.lists(words, max_size=7)))
    options = {"after_text": after_text, "truncated": truncated}
    assert outcome(tool_format, cut(text, cuts), **options) == outcome(
        tool_format, [text], **options
    )


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [(HERMES, "a <tool_cal \n"), (LLAMA3, '{"name": "Bob"}'), (LLAMA3, ' {"na')],
)
def test_what_only_looks_like_a_call_is_text(tool_format, text):
    assert parsed(tool_format, text) == [(Content, text)]


def test_whitespace_in_the_format_is_ignored():
    text = '<tool_call> { "name":"f",\n"arguments" : {"a": 1} }</tool_call>\n'
    assert parsed(HERMES, text) == [(CallName, "f"), (CallArguments, '{"a": 1}')]


@pytest.mark.parametrize("call", [("g", "{}"), ("f", "[]"), ("f", "{"), ("f", "{}}")])
def test_a_malformed_call_is_rejected(call):
    assert outcome(HERMES, HERMES.spell([call])) == "malformed"


def split(pieces, opened_by_prompt):
    parser = ReasoningParser(ReasoningMarkers("<think>", "</think>", opened_by_prompt))
    reasoning, content = zip(*map(parser.feed, pieces), parser.flush(), strict=True)
    return "".join(reasoning), "".join(content)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "\n", "a", " "]), max_size=8),
    CUTS,
    st.booleans(),
)
def test_any_text_splits_the_same_in_any_chunks(words, cuts, opened_by_prompt):
    text = "".join(words)
    assert split(cut(text, cuts), opened_by_prompt) == split([text], opened_by_prompt)


@pytest.mark.parametrize(
    ("text", "opened_by_prompt", "expected"),
    [
        ("<think>\na\nb\n</think>\n\nc\n", False, ("a\nb", "c\n")),
        ("a</think>c</think>", True, ("a", "c</think>")),
        ("c <think>", False, ("", "c <think>")),
        ("<think>a</thi", False, ("a</thi", "")),
    ],
)
def test_reasoning_is_split_from_content(text, opened_by_prompt, expected):
    assert split(text, opened_by_prompt) == expected
