"""Compiles a `ReplyFormat` into the states and transitions that a `ReplyParser` follows."""

import string
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from llmserve.chat.formats.description import (
    ID,
    INDEX,
    KEY,
    LAST_KEY,
    NAME,
    CallFormat,
    Parameters,
    ReplyFormat,
    ValueFormat,
)
from llmserve.chat.formats.patterns import lexer_for, padding_of
from llmserve.chat.formats.values import EOF, ESCAPE, KEY_CHARACTER

# Whitespace is bounded so that a run of it is not held back, and scanned again, without end.
_SPACE = r"\s{0,32}"
_NAME = r"(?P<name>[A-Za-z0-9_.:/-]{1,257}"
_PLACEHOLDERS = {
    KEY: f"(?P<key>(?!/){KEY_CHARACTER}{{1,128}}?)",
    LAST_KEY: f"{KEY_CHARACTER}{{1,128}}?",
    ID: r"[\w.:-]{1,64}",
    INDEX: "[0-9]{1,4}",
}


class Transition(NamedTuple):
    pattern: Any
    target: str
    """This names a state, or else is `call`, `value`, `escape`, `mention`, `end` or `error`."""
    value: ValueFormat | None = None
    is_bare: bool = False
    """The call has no marker, so if it names no known tool it is only text."""


@dataclass(frozen=True)
class State:
    transitions: tuple[Transition, ...]
    """The first of these that matches is taken."""
    any: Any
    """This matches wherever any of the transitions does."""
    inert: frozenset[str]
    """No transition starts with one of these characters."""
    otherwise: str


@dataclass(frozen=True)
class StateTable:
    states: dict[str | tuple[str, ValueFormat], State]
    markers: frozenset[str]
    """The parser must see these, even where they are special tokens that text leaves out."""
    is_plain: bool
    """Once a reply's text has begun, all the rest of the reply is text."""


@lru_cache(256)
def state_table(
    reply: ReplyFormat, *, has_tools: bool, has_answer: bool, forbids_calls: bool
) -> StateTable:
    return _Compiler(reply, has_tools, has_answer, forbids_calls).table()


class _Compiler:
    def __init__(
        self, reply: ReplyFormat, has_tools: bool, has_answer: bool, forbids_calls: bool
    ) -> None:
        self._knows_calls = has_tools or forbids_calls
        self._reply, self._has_answer = reply, has_answer
        self._lexer = lexer_for(reply.tokens)
        # Where text has markers of its own, a call is recognised even if there are no tools.
        self._calls = reply.calls if self._knows_calls or reply.content_open else None
        self._states: dict[str | tuple[str, ValueFormat], State] = {}

    def table(self) -> StateTable:
        reply, calls = self._reply, self._calls
        body = [self._fixed(text, "content", pad_end=True) for text in reply.content_open]
        body += self._heads(calls.first) if calls else []
        self._add("body", body, "content")
        if reasoning := reply.reasoning:
            opened = _to(_SPACE + self._regex(reasoning.open) + r"\n{0,32}+", "reasoning")
            closed = self._regex(reasoning.close)
            self._add("start", [opened, _to(_SPACE + closed, "after_reasoning"), *body], "content")
            self._add("before_reasoning", [_to(r"\n{0,32}+", "reasoning")])
            triggers = (self._lexer.trigger(p).strip() for p in (calls.first if calls else ()))
            mentions = [_to(self._regex(text), "mention") for text in set(triggers) if text]
            closes_here = _to(r"\n{0,32}" + closed, "after_reasoning")
            self._add("reasoning", [closes_here, *mentions, _ending("")])
            self._add(
                "after_reasoning", [_to(r"\n{0,32}+", "start" if reply.content_open else "body")]
            )

        follow_text = calls.after_text if calls and not self._has_answer else ()
        closes = [*reply.content_close, *(calls.last if calls and calls.then_text == "" else ())]
        endings = [_ending(self._padded(text) + _SPACE) for text in closes if text.strip()]
        strays = [_to(marker, "error") for marker in self._stray_markers()]
        used = "".join(replace(reply, calls=calls).patterns())
        markers = frozenset(token for token in reply.tokens if token in used)
        exits = [*self._heads(follow_text), *endings, *strays, *self._specials(markers)]
        self._add("content", [*exits, _ending("")])
        if calls:
            self._add_calls(calls)
        is_plain = len(self._states["content"].transitions) == 1
        return StateTable(self._states, markers, is_plain)

    def _specials(self, markers: frozenset[str]) -> list[Transition]:
        """In text, a special token that opens reasoning does so again, and any other is dropped."""
        if self._has_answer:
            return []
        special, reasoning = sorted(markers & self._reply.special_tokens), self._reply.reasoning
        transitions = [_to(regex.escape(token), "content") for token in special]
        if reasoning and any(token in reasoning.open for token in special):
            transitions.insert(0, _to(self._regex(reasoning.open) + r"\n{0,32}+", "reasoning"))
        return transitions

    def _stray_markers(self) -> list[str]:
        """Returns the markers that must never reach a client as text."""
        reply, calls = self._reply, self._calls
        if self._has_answer or not (self._knows_calls or reply.content_open):
            return []
        patterns = [*calls.first, *calls.after_text] if calls and self._knows_calls else []
        triggers = {self._lexer.trigger(pattern).strip() for pattern in patterns}
        others = (
            self._lexer.trigger(p).strip() for p in (*reply.content_open, *reply.content_close)
        )
        triggers |= reply.tokens.intersection(others if reply.content_open else ())
        return [self._regex(text) for text in sorted({*triggers, *reply.foreign_markers}) if text]

    def _add_calls(self, calls: CallFormat) -> None:
        exits = self._heads(calls.between, is_first=False)
        exits += [_ending(_SPACE + self._regex(text) + _SPACE) for text in calls.last]
        if calls.then_text is not None and not self._has_answer:
            exits.append(_to(_SPACE + self._regex(calls.then_text) + rf"\s*+(?!{EOF})", "content"))
        self._add("after_call", exits)
        if parameters := calls.parameters:
            empty = self._fixed(parameters.empty, "after_call")
            self._add("named", [empty, *self._keys(_SPACE, parameters.before_key, parameters)])
            follows = _any_of(exits)
            for value in parameters.values:
                self._add_value(value, parameters, follows)

    def _add_value(self, value: ValueFormat, parameters: Parameters, follows: str) -> None:
        keys = self._keys(_SPACE, value.then_key, parameters)
        self._add(("literal", value), [self._fixed(value.then_end, "after_call"), *keys])
        # A string ends only where all that may follow it does, so that it can hold its own closer.
        keys = self._keys(_optional(padding_of(value.then_key)[0]), value.then_key, parameters)
        end = _to(f"{self._padded(value.then_end)}(?={follows})", "after_call")
        escapes = [Transition(regex.compile(ESCAPE), "escape")] if parameters.escapes else []
        self._add(
            ("string", value), [*escapes, end, *keys, Transition(regex.compile(EOF), "error")]
        )

    def _keys(self, space: str, before_key: str, parameters: Parameters) -> list[Transition]:
        """Returns the transitions to each kind of value, those with longer patterns first."""
        return [
            _to(
                space
                + self._regex(before_key + KEY + value.before)
                + _optional(padding_of(value.before)[1]),
                "value",
                value=value,
            )
            for value in sorted(parameters.values, key=lambda value: -len(value.before))
        ]

    def _heads(self, patterns: Iterable[str], *, is_first: bool = True) -> list[Transition]:
        assert self._calls or not patterns
        brace = "" if self._calls and self._calls.parameters else _SPACE + r"(?=\{)"
        return [
            _to(
                _SPACE + self._regex(p) + brace, "call", is_bare=is_first and self._lexer.is_bare(p)
            )
            for p in patterns
        ]

    def _fixed(self, pattern: str, target: str, *, pad_end: bool = False) -> Transition:
        padding = _optional(padding_of(pattern)[1]) if pad_end else ""
        return _to(_SPACE + self._regex(pattern) + padding, target)

    def _padded(self, pattern: str) -> str:
        """Takes only the template's own padding from the end of the text before the pattern."""
        return _optional(padding_of(pattern)[0]) + self._regex(pattern)

    def _regex(self, pattern: str) -> str:
        lexemes = [lexeme[0] for lexeme in self._lexer.split(pattern)]
        parts = [_PLACEHOLDERS.get(text) or regex.escape(text) for text in lexemes]
        for count, at in enumerate(at for at, text in enumerate(lexemes) if text == NAME):
            parts[at] = "(?P=name)" if count else _NAME + ("+)" if at == len(parts) - 1 else ")")
        return _SPACE.join(parts)

    def _add(
        self,
        name: str | tuple[str, ValueFormat],
        transitions: list[Transition],
        otherwise: str = "error",
    ) -> None:
        pattern = regex.compile(_any_of(transitions) or "(?!)", regex.S)
        inert = frozenset(c for c in string.printable if not pattern.match(c, partial=True))
        self._states[name] = State(tuple(transitions), pattern, inert, otherwise)


def _to(source: str, target: str, **details: Any) -> Transition:
    # Seeing one more character proves that no more padding, and no more of a name, is to come.
    return Transition(regex.compile(source + "(?=.)", regex.S), target, **details)


def _any_of(transitions: Iterable[Transition]) -> str:
    return "|".join(f"(?:{each.pattern.pattern})" for each in transitions)


def _ending(source: str) -> Transition:
    return Transition(regex.compile(source + EOF, regex.S), "end")


def _optional(padding: str) -> str:
    return f"(?:{regex.escape(padding)})?+" if padding else ""
