"""Describes a reply's format as the fixed text that stands between its parts.

Each piece of fixed text is a pattern: a string that may hold the placeholders below. A field with
several patterns accepts any of them, and the first is the one that the chat template writes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from llmserve.chat.formats.patterns import squeezed
from llmserve.constraints.constraint import Constraint

NAME, KEY, LAST_KEY, ID, INDEX = "${name}", "${key}", "${last_key}", "${id}", "${index}"
NOT_IN_KEY = r'\n"<>=,(){}'
"""Neither the grammar nor the parser lets a key hold one of the characters in this regex class."""

Patterns = tuple[str, ...]
Start = Literal["start", "reasoning", "after_reasoning", "body", "content"]
"""Where a prompt leaves off. From `start` the model may reason, and from `body` it may not."""


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str


@dataclass(frozen=True)
class ValueFormat:
    """The fixed text around a parameter's value."""

    holds: Literal["strings", "others", "any"]
    """Strings are written raw, and other values as literals. With `any`, the schema tells which."""
    before: str
    """This stands between the key and the value."""
    then_key: str
    """This stands between the value and the next key."""
    then_end: str
    """This stands between the last value and the end of its call."""


@dataclass(frozen=True)
class NestedSyntax:
    """How arrays and objects are written inside a parameter's value."""

    kind: Literal["json", "python", "quoted", "tags"] = "json"
    quote: str = ""
    """Under `quoted`, this stands on both sides of a raw string, and keys have no quotes."""
    open: str = ""
    close: str = ""
    item: str = ""
    """Under `tags`, each member is between `open` and `close`, and an array's have this key."""


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one at a time, as a key and a value, and not as a JSON object."""

    before_key: str
    empty: str
    """This ends a call that has no arguments."""
    values: tuple[ValueFormat, ...]
    nested: NestedSyntax = NestedSyntax()
    escapes: bool = False
    """A backslash in a string starts an escape, as in Python."""


@dataclass(frozen=True)
class CallFormat:
    """Calls read `first ARGUMENTS (between ARGUMENTS)* last`."""

    first: Patterns
    between: Patterns
    last: Patterns
    after_text: Patterns = ()
    """This takes the place of `first` when text comes before the calls."""
    then_text: str | None = None
    """This takes the place of `last` when text follows the calls. With None, no text may."""
    parameters: Parameters | None = None
    """Without this, the arguments are a JSON object."""
    sorts_keys: bool = False

    def patterns(self) -> Iterator[str]:
        yield from (*self.first, *self.between, *self.last, *self.after_text, self.then_text or "")
        if parameters := self.parameters:
            nested = parameters.nested
            yield from (parameters.before_key, parameters.empty, nested.quote, nested.open)
            yield from (text for v in parameters.values for text in (v.before, v.then_key))
            yield from (value.then_end for value in parameters.values)


@dataclass(frozen=True)
class ReplyFormat:
    calls: CallFormat | None = None
    reasoning: ReasoningFormat | None = None
    content_open: Patterns = ()
    """Some formats, such as Harmony with its channels, put even plain text between markers."""
    content_close: Patterns = ()
    foreign_markers: Patterns = ()
    """These start calls in the model's own format, which could not be read. They are errors."""
    tokens: frozenset[str] = frozenset()
    """The tokenizer has a single token for each of these parts of the patterns."""
    special_tokens: frozenset[str] = frozenset()
    """These are among `tokens`, and are never a part of a reply's text."""
    spells_calls: bool = False
    """The prompt shows a call's markers as plain text, even if there are tokens for them."""

    def patterns(self) -> Iterator[str]:
        yield from (*self.content_open, *self.content_close, *self.foreign_markers)
        if self.reasoning:
            yield from (self.reasoning.open, self.reasoning.close)
        if self.calls:
            yield from self.calls.patterns()

    def start_after(self, prompt: str) -> Start:
        """Templates turn reasoning on by opening it in the prompt, and off by closing it."""
        ending = squeezed(prompt[-400:])

        def ends_with(*patterns: str) -> bool:
            return any(ending.endswith(squeezed(pattern)) for pattern in patterns)

        if ends_with(*self.content_open):
            return "content"
        if not self.reasoning:
            return "body"
        if ends_with(self.reasoning.open):
            return "reasoning"
        if ends_with(self.reasoning.close) and not self.content_open:
            return "body" if prompt[-1].isspace() else "after_reasoning"
        return "start"


@dataclass(frozen=True)
class OutputSpec:
    """What one request's replies may hold, in which format."""

    format: ReplyFormat = ReplyFormat()
    start: Start = "body"
    answer: Constraint | None = None
    """This constrains the reply's text. If it is None, any text is allowed."""
    tools: Mapping[str, Constraint] = field(default_factory=dict)
    """This maps each tool that may be called to the constraint on its arguments."""
    call_required: bool = False
    parallel_calls: bool = True
    reasoning_required: bool = False
    """The request asked for reasoning, so a constraint may not rule it out."""
    forbids_calls: bool = False
    """The model may call no tool, although it has seen tools or calls and so might try."""

    def __hash__(self) -> int:
        return hash((self.start, self.answer, *self.tools.values()))

    @property
    def is_constrained(self) -> bool:
        return bool(self.answer or self.tools)

    @property
    def may_reason(self) -> bool:
        return self.start in ("start", "reasoning")
