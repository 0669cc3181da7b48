"""Formats that no template has to show: those that a flag names, and what models also write."""

import re
from dataclasses import replace

from llmserve.chat.formats.description import (
    NAME,
    CallFormat,
    NestedSyntax,
    Parameters,
    Patterns,
    ReasoningFormat,
    ReplyFormat,
    ValueFormat,
)
from llmserve.chat.formats.patterns import squeezed


def json_between(opened: str, closed: str, arguments_key: str = "arguments") -> CallFormat:
    first = f'{opened}\n{{"name": "{NAME}", "{arguments_key}": '
    return CallFormat((first,), (f"}}\n{closed}\n{first}",), (f"}}\n{closed}",), (first,))


THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

HERMES = json_between("<tool_call>", "</tool_call>")

_LLAMA_CALL = f'{{"name": "{NAME}", "parameters": '
_TYPED_LLAMA_CALL = f'{{"type": "function", "name": "{NAME}", "parameters": '
LLAMA3 = CallFormat(
    tuple(
        tag + call for tag in ("", "<|python_tag|>") for call in (_LLAMA_CALL, _TYPED_LLAMA_CALL)
    ),
    (f"}}; {_LLAMA_CALL}",),
    ("}",),
)

_MISTRAL_CALL = f'{{"name": "{NAME}", "arguments": '
_MISTRAL_FIRST = (f"[TOOL_CALLS] [{_MISTRAL_CALL}",)
MISTRAL = CallFormat(_MISTRAL_FIRST, (f"}}, {_MISTRAL_CALL}",), ("}]",), _MISTRAL_FIRST)
# Mistral's tokenizers use this format from version 11.
_MISTRAL_HEAD = (f"[TOOL_CALLS]{NAME}[ARGS]",)
MISTRAL_ARGS = CallFormat(_MISTRAL_HEAD, _MISTRAL_HEAD, ("",), _MISTRAL_HEAD)

_PYTHON_VALUES = (
    *(ValueFormat("strings", f"={quote}", f"{quote}, ", f"{quote})") for quote in "\"'"),
    ValueFormat("others", "=", ", ", ")"),
)
PYTHONIC = CallFormat(
    (f"[{NAME}(",),
    (f", {NAME}(",),
    ("]",),
    parameters=Parameters("", ")", _PYTHON_VALUES, NestedSyntax("python"), escapes=True),
)

# Harmony's template writes one form of each header, but its specification and models have more.
_HARMONY_NEXT = "<|end|><|start|>assistant"
_HARMONY_CALLS = tuple(
    f"{recipient}{content_type}<|message|>"
    for recipient in (
        f" to=functions.{NAME}<|channel|>commentary",
        f"<|channel|>commentary to=functions.{NAME}",
        f"<|channel|>analysis to=functions.{NAME}",
    )
    for content_type in (" json", " <|constrain|>json", "")
)
HARMONY = ReplyFormat(
    CallFormat(_HARMONY_CALLS, (), ("",), tuple(_HARMONY_NEXT + call for call in _HARMONY_CALLS)),
    content_open=tuple(
        f"<|channel|>{channel}<|message|>"
        for channel in ("final", "final <|constrain|>json", "commentary")
    ),
)

_TAG_IN_WRAPPER = re.compile(rf"\s*<[^<>]+>\s*(<\w+={re.escape(NAME)}>\s*)")

TOOL_CALL_PARSERS = {
    **dict.fromkeys(["hermes", "qwen3_json", "granite4"], HERMES),
    **dict.fromkeys(["llama3", "llama3_json", "llama4_json"], LLAMA3),
    **dict.fromkeys(["pythonic", "llama4_pythonic"], PYTHONIC),
    "mistral": MISTRAL,
}
"""These names work with any template. Any other name needs a template that shows its calls."""

REASONING_PARSERS = {
    **dict.fromkeys(["think", "deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3"], THINK),
    "mistral": MISTRAL_THINK,
}


def with_variants(reply: ReplyFormat) -> ReplyFormat:
    """Adds the other forms that models write, if a derived format is one that has any."""
    for known in (ReplyFormat(LLAMA3), HARMONY):
        ours, theirs = reply.calls, known.calls
        if ours and theirs and squeezed(ours.first[0]) in map(squeezed, theirs.first):
            calls = replace(
                ours,
                first=_union(ours.first, theirs.first),
                between=_union(ours.between, theirs.between),
                after_text=_union(ours.after_text, theirs.after_text),
            )
            opens = _union(reply.content_open, known.content_open)
            return replace(reply, calls=calls, content_open=opens)
    return replace(reply, calls=reply.calls and _with_inner_tag(reply.calls))


def _with_inner_tag(calls: CallFormat) -> CallFormat:
    """After text, Qwen3-Coder often leaves out `<tool_call>`, and starts at `<function=NAME>`."""
    if calls.after_text and (found := _TAG_IN_WRAPPER.fullmatch(calls.after_text[0])):
        inner = (found[1],)
        calls = replace(calls, first=calls.first + inner, after_text=calls.after_text + inner)
    return calls


def _union(first: Patterns, second: Patterns) -> Patterns:
    return (*first, *(text for text in second if squeezed(text) not in map(squeezed, first)))
