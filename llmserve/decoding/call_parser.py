"""Separates a streamed reply's content from its tool calls."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from llmserve.chat.tools import ToolFormat
from llmserve.protocol.errors import OutputRejected
from llmserve.tokenization.stops import partial_match_start

_JSON_STRUCTURE = re.compile(r'[{}"\\]')


class Content(NamedTuple):
    text: str


class CallName(NamedTuple):
    name: str


class CallArguments(NamedTuple):
    text: str


Piece = Content | CallName | CallArguments


class CallParser:
    """Returns the same pieces however the text is chunked, and ignores the format's whitespace.

    Each state is a method that consumes what it can of `_buffer`, and returns whether to continue.
    """

    def __init__(self, syntax: ToolFormat, names: Collection[str], *, after_text: bool) -> None:
        self._trigger = syntax.trigger if after_text else None
        self._first_heads = {
            _no_spaces(opening + name + syntax.middle): name
            for opening in (syntax.opening, *syntax.other_openings)
            for name in names
        }
        self._later_heads = {
            _no_spaces(syntax.between + name + syntax.middle): name for name in names
        }
        self._closing = _no_spaces(syntax.closing)
        self._state: Callable[[], bool] = self._before_trigger if self._trigger else self._at_start
        self._buffer = ""
        self._pieces: list[Piece] = []
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str) -> list[Piece]:
        self._buffer += text
        while self._buffer and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def consume_arguments(self, text: str) -> bool:
        """Consumes `text` if all of it is inside a call's arguments. If not, `feed` must get it."""
        return bool(self._depth) and "}" not in text and not self._end_of_object(text)

    def finish(self, *, truncated: bool) -> list[Piece]:
        if self._state in (self._before_trigger, self._at_start, self._in_content):
            return [Content(self._buffer)] if self._buffer else []
        is_closed = self._state == self._after_call and _no_spaces(self._buffer) == self._closing
        if not (is_closed or truncated):
            raise _malformed()
        return []

    def _before_trigger(self) -> bool:
        assert self._trigger
        found = self._buffer.find(self._trigger)
        end = found if found >= 0 else partial_match_start(self._buffer, self._trigger)
        # Trailing whitespace is held back, because it is dropped if a call follows.
        self._emit(Content, len(self._buffer[:end].rstrip()))
        if found >= 0:
            self._state = self._at_first_call
        return found >= 0

    def _at_start(self) -> bool:
        if not self._could_begin(self._first_heads):
            self._state = self._in_content
            return True
        return self._begin_call(self._first_heads)

    def _in_content(self) -> bool:
        self._emit(Content, len(self._buffer))
        return False

    def _at_first_call(self) -> bool:
        if not self._could_begin(self._first_heads):
            raise _malformed()
        return self._begin_call(self._first_heads)

    def _in_arguments(self) -> bool:
        if not self._depth:
            self._buffer = self._buffer.lstrip()
            if self._buffer[:1] not in ("", "{"):
                raise _malformed()
        end = self._end_of_object(self._buffer)
        self._emit(CallArguments, end or len(self._buffer))
        if end:
            self._state = self._after_call
        return bool(end)

    def _after_call(self) -> bool:
        if not (
            self._could_begin(self._later_heads)
            or self._closing.startswith(_no_spaces(self._buffer))
        ):
            raise _malformed()
        return self._begin_call(self._later_heads)

    def _could_begin(self, heads: dict[str, str]) -> bool:
        text = _no_spaces(self._buffer)
        return any(head.startswith(text) or text.startswith(head) for head in heads)

    def _begin_call(self, heads: dict[str, str]) -> bool:
        text = _no_spaces(self._buffer)
        for head, name in heads.items():
            if text.startswith(head):
                visible = [at for at, char in enumerate(self._buffer) if not char.isspace()]
                self._buffer = self._buffer[visible[len(head) - 1] + 1 :]
                self._pieces.append(CallName(name))
                self._state = self._in_arguments
                return True
        return False

    def _end_of_object(self, text: str) -> int | None:
        """Tracks JSON nesting through `text`, and returns where the arguments end, if they do."""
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
            self._pieces.append(kind(self._buffer[:length]))
            self._buffer = self._buffer[length:]


def _no_spaces(text: str) -> str:
    return "".join(text.split())


def _malformed() -> OutputRejected:
    return OutputRejected("The model's output is not a well-formed tool call.", param="tools")
