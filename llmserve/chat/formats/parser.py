"""Splits a reply into reasoning, text and tool calls as it arrives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from llmserve.chat.formats import values
from llmserve.chat.formats.description import OutputSpec, ValueFormat
from llmserve.chat.formats.patterns import lexer_for
from llmserve.chat.formats.states import State, Transition, state_table
from llmserve.chat.formats.values import EOF, Reader, malformed
from llmserve.protocol.errors import OutputRejected


class Listener(Protocol):
    """Receives the parts of a reply in order. Any text may be empty."""

    def on_reasoning(self, text: str) -> None: ...

    def on_content(self, text: str) -> None: ...

    def on_call(self, name: str) -> None: ...

    def on_arguments(self, text: str) -> None:
        """Receives the next piece of the last call's arguments, which are a JSON object."""


class ReplyParser:
    """Gives the same result however the text is cut, and raises `OutputRejected` on a bad call.

    At any time it is reading free text up to a pattern, reading a value, or expecting a pattern.
    """

    def __init__(self, output: OutputSpec, listener: Listener) -> None:
        self._output, self._listener = output, listener
        self._table = state_table(
            output.format,
            has_tools=bool(output.tools),
            has_answer=bool(output.answer),
            forbids_calls=output.forbids_calls,
        )
        self.markers = self._table.markers
        self._parameters = output.format.calls and output.format.calls.parameters
        self._buffer = self._tool = ""
        self._keys: set[str] = set()
        self._mentions_call = False
        """Reasoning may hold a call's marker, but if it then never closes, the call is lost."""
        self._reader: Reader | None = None
        self._string: values.RawValue | None = None
        self._enter("before_reasoning" if output.start == "reasoning" else output.start)

    def feed(self, text: str) -> None:
        if self.is_plain:
            self._listener.on_content(text)
        elif self._on_text and not self._buffer and self._state.inert.issuperset(text):
            self._on_text(text)  # Most tokens take this path, which is much faster than a search.
        else:
            self._buffer += text
            while self._buffer and self._step():
                pass

    @property
    def is_in_marker(self) -> bool:
        """Says whether text is being held back because it may be a marker."""
        return bool(self._buffer.strip())

    def settle(self) -> None:
        """Takes a pattern that the text ends with, without waiting to see if it could be longer."""
        for transition in self._state.transitions:
            found = transition.pattern.match(self._buffer + EOF)
            if found and found.end() <= len(self._buffer):
                self._buffer = self._buffer[found.end() :]
                self._take(transition, found)
                return

    def finish(self, *, truncated: bool) -> None:
        if self.is_plain:
            return
        if not truncated:
            self.feed(EOF)
            if self.in_reasoning and self._mentions_call:
                raise OutputRejected(
                    "The model made a tool call inside its reasoning.", param="tools"
                )
        elif not (self._tool or lexer_for(self._output.format.tokens).markers(self._buffer)):
            # This only looked like the start of a marker.
            if self.in_reasoning:
                self._listener.on_reasoning(self._buffer)
            elif self._on_text or not self._output.format.content_open:
                self._listener.on_content(self._buffer)

    def _step(self) -> bool:
        """Consumes what it can of the buffer, and returns whether there may be more to do."""
        state, buffer = self._state, self._buffer
        if self._reader:
            end, is_done = self._reader.read(buffer)
            self._buffer, self._reader = buffer[end:], None if is_done else self._reader
            return is_done
        if self._on_text:
            found = state.any.search(buffer, partial=True)
            start, is_partial = found.start(), found.partial
            if not is_partial:  # A search prefers a whole match to an earlier, partial one.
                start = state.any.search(buffer[:start], partial=True).start()
            self._buffer = buffer[start:]
            self._on_text(buffer[:start])
            if is_partial:
                return False
        return self._follow(state)

    def _follow(self, state: State) -> bool:
        for transition in state.transitions:
            if not (found := transition.pattern.match(self._buffer, partial=True)):
                continue
            if found.partial:
                return False
            if not transition.is_bare or found["name"] in self._output.tools:
                self._buffer = self._buffer[found.end() :]
                self._take(transition, found)
                return True
        if self._on_text:  # It only looked like a pattern, as a bare call to no known tool does.
            self._on_text(self._buffer[0])
            self._buffer = self._buffer[1:]
        else:
            self._enter(state.otherwise)
        return True

    def _take(self, transition: Transition, found: Any) -> None:
        if transition.target == "escape":
            self._listener.on_arguments(values.escape_as_json(found[0]))
            return
        if transition.target == "mention":
            self._mentions_call = True
            self._listener.on_reasoning(found[0])
            return
        if transition.target == "error":
            raise self._error(found[0])
        if self._string:
            self._string.close()
            self._string = None
        if transition.target == "call":
            self._begin_call(found["name"])
        elif transition.value:
            self._begin_value(found["key"].strip(), transition.value)
        elif transition.target != "end":
            if transition.target == "after_call":
                self._listener.on_arguments("}" if self._keys else "{}")
            self._enter(transition.target)

    def _enter(self, name: str | tuple[str, ValueFormat]) -> None:
        if name == "error":
            raise malformed()
        self._state = self._table.states[name]
        self.in_reasoning = name in ("before_reasoning", "reasoning")
        self.is_plain = name == "content" and self._table.is_plain
        self._on_text: Callable[[str], None] | None = None
        if name == "reasoning":
            self._on_text = self._listener.on_reasoning
        elif name == "content":
            self._on_text = self._listener.on_content

    def _begin_call(self, name: str) -> None:
        if name not in self._output.tools:
            message = f"The model called {name!r}, which is not a tool that it may call."
            raise OutputRejected(message, param="tools")
        self._tool, self._keys = name, set()
        self._listener.on_call(name)
        if not self._parameters:
            self._reader = values.JsonObjectReader(self._listener.on_arguments)
        self._enter("named" if self._parameters else "after_call")

    def _begin_value(self, key: str, form: ValueFormat) -> None:
        assert self._parameters
        if key in self._keys:
            raise OutputRejected(f"The model wrote the argument {key!r} twice.", param="tools")
        write, nested = self._listener.on_arguments, self._parameters.nested
        write(f'{", " if self._keys else "{"}"{values.string_content(key)}": ')
        self._keys.add(key)
        schema = self._output.tools[self._tool].values.member(key)
        if nested.kind == "tags" and schema.types & {"array", "object"}:
            self._reader = values.TagReader(write, nested, schema)
        elif form.holds == "others" or (form.holds == "any" and "string" not in schema.types):
            self._reader = values.LiteralReader(write, nested)
        else:
            # Where other values have a form of their own, this one can only be a string.
            is_string = any(other.holds == "others" for other in self._parameters.values)
            is_string = is_string or form.holds == "strings"
            self._string = values.RawValue(write, None if is_string else schema, nested)
        self._enter(("string" if self._string else "literal", form))
        self._on_text = self._string.add if self._string else None

    def _error(self, text: str) -> OutputRejected:
        if text not in self._output.format.foreign_markers:
            return malformed()
        message = f"The model wrote {text!r}, which starts a tool call that llmserve cannot read."
        return OutputRejected(message, param="tools")


@dataclass
class ParsedReply:
    """A listener that collects a whole reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, output: OutputSpec, *pieces: str, truncated: bool = False) -> Self:
        parser = ReplyParser(output, reply := cls())
        for piece in pieces:
            parser.feed(piece)
        parser.finish(truncated=truncated)
        return reply

    def on_reasoning(self, text: str) -> None:
        self.reasoning += text

    def on_content(self, text: str) -> None:
        self.content += text

    def on_call(self, name: str) -> None:
        self.calls.append((name, ""))

    def on_arguments(self, text: str) -> None:
        self.calls[-1] = self.calls[-1][0], self.calls[-1][1] + text
