"""Telling a reply's text from its tool calls, as it arrives."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from llmserve.chat.tools import ToolFormat
from llmserve.protocol.errors import OutputRejected
from llmserve.tokenization.stops import partial_match_start

_JSON_STRUCTURE = re.compile(r'[{}"\\]')


class Content(NamedTuple):
    text: str


class CallBegun(NamedTuple):
    name: str


class CallArguments(NamedTuple):
    text: str


Piece = Content | CallBegun | CallArguments


class CallParser:
    """Gives the same pieces however the text is cut. Whitespace in the format's own text is free.

    Each state is a method that consumes what it can of `_text`, and says whether to go on.
    """

    def __init__(self, form: ToolFormat, names: Collection[str], *, after_text: bool) -> None:
        self._trigger = form.trigger if after_text else None
        self._first = {
            _squeezed(opening + name + form.middle): name
            for opening in (form.opening, *form.other_openings)
            for name in names
        }
        self._later = {_squeezed(form.between + name + form.middle): name for name in names}
        self._closing = _squeezed(form.closing)
        self._state: Callable[[], bool] = self._before_trigger if self._trigger else self._at_start
        self._text = ""
        self._pieces: list[Piece] = []
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str) -> list[Piece]:
        self._text += text
        while self._text and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def is_all_arguments(self, text: str) -> bool:
        """A quick test, which consumes `text` if it passes. Otherwise, `feed` it."""
        return bool(self._depth) and "}" not in text and not self._end_of_object(text)

    def finish(self, *, cut_short: bool) -> list[Piece]:
        if self._state in (self._before_trigger, self._at_start, self._in_content):
            return [Content(self._text)] if self._text else []
        if not cut_short and (self._state, _squeezed(self._text)) != (
            self._after_call,
            self._closing,
        ):
            raise _malformed()
        return []

    def _before_trigger(self) -> bool:
        assert self._trigger
        found = self._text.find(self._trigger)
        end = found if found >= 0 else partial_match_start(self._text, self._trigger)
        # Whitespace before a call is layout, so it waits to see what follows.
        self._emit(Content, len(self._text[:end].rstrip()))
        if found >= 0:
            self._state = self._at_first_call
        return found >= 0

    def _at_start(self) -> bool:
        if not self._could_begin(self._first):
            self._state = self._in_content
            return True
        return self._begin_call(self._first)

    def _in_content(self) -> bool:
        self._emit(Content, len(self._text))
        return False

    def _at_first_call(self) -> bool:
        if not self._could_begin(self._first):
            raise _malformed()
        return self._begin_call(self._first)

    def _in_arguments(self) -> bool:
        if not self._depth:
            self._text = self._text.lstrip()
            if self._text[:1] not in ("", "{"):
                raise _malformed()
        end = self._end_of_object(self._text)
        self._emit(CallArguments, end or len(self._text))
        if end:
            self._state = self._after_call
        return bool(end)

    def _after_call(self) -> bool:
        if not (self._could_begin(self._later) or self._closing.startswith(_squeezed(self._text))):
            raise _malformed()
        return self._begin_call(self._later)

    def _could_begin(self, heads: dict[str, str]) -> bool:
        text = _squeezed(self._text)
        return any(head.startswith(text) or text.startswith(head) for head in heads)

    def _begin_call(self, heads: dict[str, str]) -> bool:
        text = _squeezed(self._text)
        for head, name in heads.items():
            if text.startswith(head):
                visible = [at for at, char in enumerate(self._text) if not char.isspace()]
                self._text = self._text[visible[len(head) - 1] + 1 :]
                self._pieces.append(CallBegun(name))
                self._state = self._in_arguments
                return True
        return False

    def _end_of_object(self, text: str) -> int | None:
        """Follows JSON's nesting through `text`, and returns where the arguments end."""
        escaped_at = 0 if self._escaped else -1
        for found in _JSON_STRUCTURE.finditer(text):
            if found.start() == escaped_at:
                continue
            if found[0] == "\\":
                escaped_at = found.end()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self._escaped = False
                    return found.end()
        self._escaped = escaped_at == len(text)
        return None

    def _emit(self, kind: type[Content | CallArguments], length: int) -> None:
        if length:
            self._pieces.append(kind(self._text[:length]))
            self._text = self._text[length:]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _malformed() -> OutputRejected:
    return OutputRejected("The model's output is not a well-formed tool call.", param="tools")
