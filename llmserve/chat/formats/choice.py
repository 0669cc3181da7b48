"""Chooses a model's reply format: the one that its template shows, or a flag's, or the generic."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmserve.chat.formats import known
from llmserve.chat.formats.check import format_error
from llmserve.chat.formats.derive import body_of, derive_reasoning, derive_text
from llmserve.chat.formats.derive_calls import (
    Underivable,
    calls_in_instructions,
    calls_in_response_template,
    derive_calls,
)
from llmserve.chat.formats.description import CallFormat, ReasoningFormat, ReplyFormat
from llmserve.chat.formats.patterns import lexer_for, squeezed
from llmserve.chat.formats.samples import FIRST_NAME, Samples
from llmserve.errors import UsageError

_CALL_MARKER = re.compile(r"(?i)^\W*(\w+\W)?(tool|function)\W?_?calls?(_?(start|begin))?\W*$")


@dataclass(frozen=True)
class FormatChoice:
    format: ReplyFormat
    calls_source: str
    """This says where the format of calls was found, or is `generic`."""
    reasoning_source: str = ""
    warning: str | None = None
    """This says why a template that has tools got the generic format."""
    example: str = ""
    """This is a call as the template renders one."""

    @property
    def is_generic(self) -> bool:
        return self.calls_source == "generic"

    @property
    def trigger(self) -> str:
        assert self.format.calls
        return lexer_for(self.format.tokens).trigger(self.format.calls.first[0]).strip()

    def describe(self) -> dict[str, Any]:
        """Returns what /v1/models says of the model's formats."""
        calls, reasoning = self.format.calls, self.format.reasoning
        assert calls
        arguments = "json"
        if calls.parameters:
            is_tagged = lexer_for(self.format.tokens).trigger(
                calls.parameters.empty + calls.parameters.values[0].then_key
            )
            arguments = "tagged" if is_tagged and not calls.parameters.nested.quote else "literal"
        tool_calls = {
            "format": "generic" if self.is_generic else "native",
            "found_in": None if self.is_generic else self.calls_source,
            "starts_with": calls.first[0].strip(),
            "arguments": arguments,
            "warning": self.warning,
        }
        found = reasoning and {
            "found_in": self.reasoning_source,
            "starts_with": reasoning.open.strip(),
            "ends_with": reasoning.close.strip(),
        }
        return {"tool_calls": tool_calls, "reasoning": found}

    def __str__(self) -> str:
        calls, reasoning = self.describe().values()
        text = "tool calls in the generic format"
        if not self.is_generic:
            syntax = f"{calls['starts_with']!r} with {calls['arguments']} arguments"
            text = f"native tool calls, {syntax} (from {calls['found_in']})"
        if not reasoning:
            return f"{text}; no reasoning"
        markers = f"{reasoning['starts_with']!r} and {reasoning['ends_with']!r}"
        return f"{text}; reasoning between {markers} (from {reasoning['found_in']})"


def choose_format(
    samples: Samples, response_template: Mapping[str, Any], tool_parser: str, reasoning_parser: str
) -> FormatChoice:
    """Raises `UsageError` if a flag names a format that the template does not show."""
    derived, source = derive_reasoning(samples)
    text = _with_tokens(derive_text(samples, derived), samples)
    if error := format_error(samples, text):
        derived, text = None, ReplyFormat()
    choice = _choose_calls(samples, text, response_template, tool_parser)
    if error and not choice.warning:
        choice = replace(choice, warning=f"its replies are read as plain text, because {error}")

    reasoning = derived
    if reasoning_parser == "none":
        reasoning = derived if text.content_open else None  # Channels cannot be shown as text.
    elif reasoning_parser in ("think", "mistral") or (reasoning_parser != "auto" and not derived):
        reasoning, source = known.REASONING_PARSERS.get(reasoning_parser), "--reasoning-parser"
        if not reasoning:
            raise _not_shown("--reasoning-parser", reasoning_parser, "reasoning")
    elif not derived:
        reasoning, source = _reasoning_in(response_template), "the response template"
    reply = _with_tokens(replace(choice.format, reasoning=reasoning), samples)
    return replace(choice, format=reply, reasoning_source=source)


def _choose_calls(
    samples: Samples, text: ReplyFormat, response_template: Mapping[str, Any], parser: str
) -> FormatChoice:
    if parser == "generic":
        return _generic(text, samples, None)
    choice = _from_template(samples, text, response_template)
    if parser == "auto":
        return choice
    named = known.TOOL_CALL_PARSERS.get(parser)
    if named is known.MISTRAL and samples.vocabulary.added_token("[ARGS]") is not None:
        named = known.MISTRAL_ARGS
    if not choice.is_generic and (not named or _start_alike(named, choice)):
        return choice
    if not named:
        raise _not_shown("--tool-call-parser", parser, "tool calls", choice.warning)
    return FormatChoice(replace(text, calls=named), "--tool-call-parser")


def _from_template(
    samples: Samples, text: ReplyFormat, response_template: Mapping[str, Any]
) -> FormatChoice:
    supports = samples.supports
    if not supports.tool_history:
        for calls, source in (
            (calls_in_response_template(response_template), "the response template"),
            (calls_in_instructions(samples), "the prompt's instructions"),
        ):
            if calls and supports.tools:
                return FormatChoice(replace(text, calls=calls), source)
        return _generic(text, samples, "it renders no tool call" if supports.tools else None)
    try:
        reply = _with_tokens(known.with_variants(derive_calls(samples, text)), samples)
        error = format_error(samples, reply)
    except Underivable as reason:
        error = str(reason)
    if error:
        return _generic(text, samples, error)
    example = body_of(samples.reply("", None, {"key_s": "VALUE"}), text.reasoning).strip()
    example = example.replace(FIRST_NAME, "FUNCTION_NAME").replace("key_s", "PARAMETER")
    choice = FormatChoice(reply, "rendered turns", example=example)
    # Without a place for tools, the template may only be a relative's, on a model never taught it.
    if not supports.tools and not samples.vocabulary.added_tokens_in(choice.trigger):
        return _generic(text, samples, None)
    return choice


def _generic(text: ReplyFormat, samples: Samples, reason: str | None) -> FormatChoice:
    """The generic format is Hermes's, taught in the system message."""
    own = body_of(samples.reply("", None, {}), text.reasoning).partition(FIRST_NAME)
    markers = {samples.lexer.trigger(own[0]).strip()} if own[1] else set()
    if reason:
        markers.update(filter(_CALL_MARKER.match, samples.vocabulary.added_tokens))
    foreign = tuple(sorted(marker for marker in markers - {"", "<tool_call>"} if "/" not in marker))
    calls = known.HERMES
    if text.content_open:  # The call is then a part of the text.
        calls = replace(calls, first=(text.content_open[0] + calls.first[0],))
    reply = replace(text, calls=calls, foreign_markers=foreign)
    warning = reason and f"its template has tools, but it gets the generic format: {reason}"
    return FormatChoice(replace(reply, spells_calls=True), "generic", warning=warning)


def _start_alike(named: CallFormat, choice: FormatChoice) -> bool:
    """Returns whether a derived format is a variety of the one that a flag names."""
    derived, lexer = choice.format.calls, lexer_for(choice.format.tokens)
    assert derived
    if bool(named.parameters) != bool(derived.parameters):
        return False
    ours, theirs = (lexer.trigger(calls.first[0]) or calls.first[0] for calls in (derived, named))
    return squeezed(ours) == squeezed(theirs)


def _reasoning_in(response_template: Mapping[str, Any]) -> ReasoningFormat | None:
    for key in ("reasoning_content", "thinking", "reasoning"):
        match response_template.get("fields", {}).get(key):
            case {"open": str(opened), "close": str(closed)}:
                return ReasoningFormat(opened, closed)
    return None


def _with_tokens(reply: ReplyFormat, samples: Samples) -> ReplyFormat:
    vocabulary = samples.vocabulary
    tokens = vocabulary.added_tokens_in("\n".join(reply.patterns()))
    special = frozenset(token for token in tokens if vocabulary.special_token_ids([token]))
    return replace(reply, tokens=tokens, special_tokens=special)


def _not_shown(flag: str, name: str, what: str, warning: str | None = None) -> UsageError:
    detail = f" ({warning})" if warning else ""
    return UsageError(
        f"{flag} {name} needs a chat template that shows the model's {what}, and this one does"
        f" not{detail}: give such a template as --chat-template, or remove the flag"
    )
