"""Writes earlier tool calls and their results as text, for a template that cannot render them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from llmserve.chat.conversation import Capabilities, Message, parsed_arguments
from llmserve.chat.formats.choice import FormatChoice
from llmserve.chat.formats.description import NAME, CallFormat
from llmserve.chat.tools import render_results

_Protect = Callable[[str], str]


def write_calls(
    calls: CallFormat, written: Iterable[tuple[str, str]], protect: _Protect = str
) -> str:
    """Writes calls from their names and JSON arguments. `protect` is applied to the fixed text."""
    parts: list[str] = []
    for name, arguments in written:
        head = (calls.between if parts else calls.after_text or calls.first)[0]
        parts += [protect(head).replace(NAME, name), _write_arguments(calls, arguments)]
    return "".join(parts) + protect(calls.last[0])


def with_tools_as_text(
    turns: Sequence[Message], choice: FormatChoice, supports: Capabilities, protect: _Protect
) -> list[Message]:
    last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
    calls, markers = choice.format.calls, choice.format.reasoning
    assert calls
    is_taught = choice.is_generic or not supports.tools

    def calls_as_text(at: int, turn: Message) -> Message:
        if not turn.tool_calls:
            return turn
        written = (
            (c.name, json.dumps(parsed_arguments(c), ensure_ascii=False)) for c in turn.tool_calls
        )
        content = "\n".join(filter(None, [turn.content, write_calls(calls, written, protect)]))
        # In a tool loop that is still running, the model needs to see why it made the call.
        if turn.reasoning and markers and at > last_question and not supports.reasoning_key:
            opened, closed = (protect(text.strip()) for text in (markers.open, markers.close))
            content = f"{opened}\n{turn.reasoning}\n{closed}\n{content}"
        return replace(turn, content=content, tool_calls=())

    def results_as_text(results: Sequence[Message]) -> Message:
        texts = [result.content for result in results]
        return Message("user", render_results(texts) if is_taught else "\n\n".join(texts))

    rewritten: list[Message] = []
    for are_results, group in groupby(map(calls_as_text, range(len(turns)), turns), _is_result):
        run = list(group)
        rewritten += [results_as_text(run)] if are_results and not supports.tool_role else run
    return rewritten


def _is_result(turn: Message) -> bool:
    return turn.role == "tool"


def _write_arguments(calls: CallFormat, arguments: str) -> str:
    """Only the pythonic format, of those that a flag can name, has other than JSON arguments."""
    if not calls.parameters:
        return arguments
    given: Any = json.loads(arguments)
    members = given.items() if isinstance(given, dict) else ()
    pairs = (
        f"{key}={json.dumps(v, ensure_ascii=False) if isinstance(v, str) else repr(v)}"
        for key, v in members
    )
    return ", ".join(pairs) + calls.parameters.empty
