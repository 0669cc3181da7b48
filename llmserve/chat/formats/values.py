"""Streaming readers that turn a call's arguments, in any syntax, into JSON text."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import msgspec
import regex

from llmserve.chat.formats.description import KEY, NOT_IN_KEY, NestedSyntax
from llmserve.constraints.value_schema import ValueSchema
from llmserve.protocol.errors import OutputRejected

# A parser appends this to the end of a reply. It is a lone surrogate, so no model can write it.
EOF = "\ud800"
KEY_CHARACTER = f"[^{NOT_IN_KEY}{EOF}]"
ESCAPE = rf"\\(?:u[0-9a-fA-F]{{4}}|x[0-9a-fA-F]{{2}}|U00[01][0-9a-fA-F]{{5}}|[^uxU{EOF}])"

_WORDS = {"True": "true", "False": "false", "None": "null", ",": ", ", ":": ": "}
_FIRST_CHARACTERS = {
    "number": "-0123456789",
    "boolean": "tfTF",
    "null": "nN",
    "array": "[",
    "object": "{",
}
_MAX_SCALAR_LENGTH = 64

Write = Callable[[str], None]


class Reader(Protocol):
    def read(self, text: str) -> tuple[int, bool]:
        """Writes what it can as JSON. Returns how much it consumed, and whether the value ended."""


def malformed() -> OutputRejected:
    return OutputRejected("The model's output is not a well-formed tool call.", param="tools")


class JsonObjectReader:
    """Passes a JSON object through as it was written, and only looks for its end."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, text: str) -> tuple[int, bool]:
        if text[-1] == EOF:
            raise malformed()
        # A token has only a few characters, so a loop over them is faster than a search.
        for end, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._write(text[:end])
                    return end, True
        self._write(text)
        return len(text), False


class LiteralReader:
    """Reads one value in JSON's syntax, in Python's, or in the like with a marker for its quote."""

    def __init__(self, write: Write, syntax: NestedSyntax) -> None:
        self._write = write
        self._marker = syntax.quote
        self._brackets: list[str] = []
        self._expects_key = False
        self._quote = ""

    def read(self, text: str) -> tuple[int, bool]:
        at = 0
        while True:
            if self._quote:
                found = _string_end(self._quote, self._marker).search(text, at, partial=True)
                self._write(string_content(text[at : found.start()]))
            else:
                found = _lexeme(self._marker, self._expects_key).match(text, at, partial=True)
            if not found or found[0] == EOF:
                raise malformed()
            if found.partial:
                return found.start(), False
            at = found.end()
            self._take(str(found.lastgroup), found[0].strip(" \n\t\r") or found[0])
            if not (self._quote or self._brackets):
                return at, True

    def _take(self, kind: str, text: str) -> None:
        if kind == "escape":
            self._write(escape_as_json(text))
        elif kind == "quote":
            self._quote = "" if self._quote else text
            self._write('"')
        else:
            if text in ("[", "{"):
                self._brackets.append(text)
            elif text in ("]", "}"):
                del self._brackets[-1:]
            self._write(f'"{string_content(text)}"' if kind == "key" else _WORDS.get(text, text))
        self._expects_key = text in ("{", ",") and self._brackets[-1:] == ["{"]


@dataclass
class _Element:
    key: str
    schema: ValueSchema
    text: list[str] = field(default_factory=list)
    members: list[tuple[str, Any]] = field(default_factory=list)


class TagReader:
    """Reads one value whose arrays and objects are nested tags, up to its own closing tag."""

    def __init__(self, write: Write, syntax: NestedSyntax, schema: ValueSchema) -> None:
        self._write, self._syntax = write, syntax
        self._open = [_Element("", schema)]

    def read(self, text: str) -> tuple[int, bool]:
        at = 0
        while True:
            found, element = _tags(self._syntax).search(text, at, partial=True), self._open[-1]
            element.text.append(text[at : found.start()])
            if found.partial:
                return found.start(), False
            if found[0] == EOF:
                raise malformed()
            if key := found["opened"]:
                is_item = key == self._syntax.item and "array" in element.schema.types
                schema = element.schema
                inner = schema.item(len(element.members)) if is_item else schema.member(key)
                self._open.append(_Element(key, inner))
            elif len(self._open) == 1:
                self._write(json.dumps(self._value(element), ensure_ascii=False))
                return found.start(), True
            elif found["closed"] == self._open.pop().key:
                self._open[-1].members.append((element.key, self._value(element)))
            else:
                raise malformed()
            at = found.end()

    def _value(self, element: _Element) -> Any:
        text, members, types = "".join(element.text), element.members, element.schema.types
        if not members and (text or "string" in types):
            return msgspec.json.decode(typed(text, element.schema, self._syntax))
        if text.strip():
            raise malformed()
        if "array" in types and all(key == self._syntax.item for key, _ in members):
            return [value for _, value in members]
        return dict(members) if members or "object" in types else None


class RawValue:
    """Writes raw text as a JSON string, unless it is another value that its schema allows."""

    def __init__(self, write: Write, schema: ValueSchema | None, syntax: NestedSyntax) -> None:
        """Without a `schema`, the text is a string whatever it looks like."""
        self._write, self._syntax = write, syntax
        self._schema = schema if schema and schema.types != {"string"} else None
        self._held = ""
        if not self._schema:
            write('"')

    def add(self, text: str) -> None:
        if self._schema and text:
            self._held += text
            kinds = [k for k in self._schema.types if self._held[0] in _FIRST_CHARACTERS.get(k, "")]
            is_short = len(self._held) <= _MAX_SCALAR_LENGTH
            if kinds and (is_short or kinds[0] in ("array", "object")):
                return
            self._schema, text = None, self._held
            self._write('"')
        self._write(string_content(text))

    def close(self) -> None:
        self._write(typed(self._held, self._schema, self._syntax) if self._schema else '"')


def typed(text: str, schema: ValueSchema, syntax: NestedSyntax) -> str:
    """Returns raw text as JSON: as a literal of another type that `schema` allows, or a string."""
    written: list[str] = []
    try:
        if LiteralReader(written.append, syntax).read(text + EOF) == (len(text), True):
            value = msgspec.json.decode("".join(written))
            if not isinstance(value, str) and schema.may_hold(value) and not text[0].isspace():
                return "".join(written)
    except (OutputRejected, msgspec.MsgspecError, UnicodeError, RecursionError):
        pass
    return f'"{string_content(text)}"'


def string_content(text: str) -> str:
    """Returns `text` as it stands between the quotes of a JSON string."""
    return msgspec.json.encode(text)[1:-1].decode()


def escape_as_json(escape: str) -> str:
    """Translates one of Python's or JSON's escapes. An unknown one keeps its backslash."""
    if escape[1] in 'bfnrtu"\\/':
        return escape
    if escape[1] in "xU":
        return json.dumps(chr(min(int(escape[2:], 16), 0x10FFFF)))[1:-1]
    return "'" if escape[1] == "'" else string_content(escape)


@lru_cache(64)
def _lexeme(marker: str, expects_key: bool) -> Any:
    quotes = regex.escape(marker) if marker else "[\"']"
    if expects_key and marker:
        other = rf"(?P<key>{KEY_CHARACTER}+?)(?=\s*:)|(?P<word>\}})"
    else:
        other = r"(?P<word>[][{},:]|-?[0-9][0-9.eE+-]*+(?=.)|[tT]rue|[fF]alse|null|None)"
    return regex.compile(rf"\s*+(?:(?P<quote>{quotes})|{other})", regex.DOTALL)


@lru_cache(64)
def _string_end(quote: str, marker: str) -> Any:
    escapes = "" if marker else f"|(?P<escape>{ESCAPE})"
    return regex.compile(f"(?P<quote>{regex.escape(quote)}){escapes}|{EOF}")


@lru_cache(64)
def _tags(syntax: NestedSyntax) -> Any:
    def tag(pattern: str, group: str) -> str:
        before, _, after = map(regex.escape, pattern.partition(KEY))
        return f"{before}(?P<{group}>{KEY_CHARACTER}{{1,128}}?){after}"

    return regex.compile(f"{tag(syntax.close, 'closed')}|{tag(syntax.open, 'opened')}|{EOF}")
