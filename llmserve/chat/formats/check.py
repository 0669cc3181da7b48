"""Tests a derived format: the template's own turns must pass its grammar, and parse back."""

import json
from collections.abc import Iterator
from typing import Any

from llmserve.chat.formats.derive import body_of
from llmserve.chat.formats.description import OutputSpec, ReplyFormat
from llmserve.chat.formats.grammar import grammar_for
from llmserve.chat.formats.parser import ParsedReply
from llmserve.chat.formats.patterns import squeezed, without_prefix
from llmserve.chat.formats.samples import FIRST_NAME, SECOND_NAME, TOOLS, Arguments, Samples
from llmserve.constraints.constraint import compile_constraint
from llmserve.constraints.grammar import matcher_for
from llmserve.protocol.errors import ServingError

_REASONING, _CONTENT = "Is 1 < 2?\n\nYes.", 'It is "2".\nSo <b>no</b>.'
_AWKWARD = {
    "key_b": True,
    "key_l": [{"a": "it's", "b": [1, False]}, {"a": "é"}],
    "key_n": -1.5,
    "key_o": {"c": "d"},
    "key_s": "  def f():\n\treturn \"<a b='c'>\\d\" # é\n",
    "key_t": "02134",
}
_Turn = tuple[str, str, str | None, tuple[Arguments, ...]]
_TEXT_TURNS: list[_Turn] = [("text", _CONTENT, None, ()), ("reasoning", _CONTENT, _REASONING, ())]
_CALL_TURNS: list[_Turn] = [
    ("one call", "", None, ({"key_s": "true"},)),
    ("a call with no arguments", "", None, ({},)),
    ("awkward arguments", "", None, (_AWKWARD,)),
    ("parallel calls", "", None, ({"key_n": 1}, {"key_s": "1e5"})),
    ("reasoning and a call", "", _REASONING, ({"key_n": 1},)),
    ("text and a call", _CONTENT, None, ({"key_n": 1},)),
]


def format_error(samples: Samples, reply: ReplyFormat) -> str | None:
    """Returns what is wrong with a format, or None if every sample turn comes through it whole."""
    vocabulary = samples.vocabulary
    tools = {t.name: compile_constraint(t.arguments, vocabulary) for t in TOOLS if reply.calls}
    output = OutputSpec(reply, "start" if reply.reasoning else "body", tools=tools)
    grammar = grammar_for(output, vocabulary)
    matcher = matcher_for(grammar, vocabulary) if grammar else None
    for label, text, expected in _turns(samples, reply):
        try:
            parsed = ParsedReply.of(output, text)
            calls = [(name, json.loads(arguments)) for name, arguments in parsed.calls]
        except (ServingError, ValueError):
            return f"a turn with {label} cannot be parsed"
        if (parsed.reasoning.strip(), parsed.content.strip(), calls) != expected:
            return f"a turn with {label} does not parse back to what was rendered"
        if matcher:
            copy = matcher.deep_copy()
            if not (copy.consume_tokens(vocabulary.encode_rendered(text)) and copy.is_accepting()):
                return f"the grammar refuses a turn with {label}"
    return None


def _turns(samples: Samples, reply: ReplyFormat) -> Iterator[tuple[str, str, Any]]:
    """Yields each sample that the template can express, with the parts that it kept."""
    calls, markers = reply.calls, reply.reasoning
    has_history = calls and samples.supports.tool_history
    for label, content, reasoning, arguments in _TEXT_TURNS + (_CALL_TURNS if has_history else []):
        text = samples.reply(content, reasoning, *arguments)
        if not text or (reasoning and not (markers and reasoning in text)):
            continue
        if content not in text or (len(arguments) > 1 and not (calls and calls.between)):
            continue
        if content and arguments and FIRST_NAME not in text:  # The call is in a turn of its own.
            continue
        if markers and reasoning and without_prefix(text, markers.open) is None:
            text = markers.open + text  # The prompt would have opened it.
        elif markers and not reasoning and squeezed(markers.close) not in squeezed(text):
            text = body_of(text, markers)
        elif markers and content and squeezed(text).startswith(squeezed(markers.open + content)):
            content, reasoning = "", content
        named = list(zip((FIRST_NAME, SECOND_NAME), arguments, strict=False))
        yield label, text, (reasoning or "", content, named)
