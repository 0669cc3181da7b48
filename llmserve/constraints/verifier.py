"""Checks a finished text against the whole of its constraint."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from llmserve.constraints.custom_input import input_of
from llmserve.constraints.grammar import Tokens, matches
from llmserve.constraints.schema import CheckedSchema
from llmserve.constraints.subschemas import walk
from llmserve.protocol.errors import OutputRejected

# Within these limits, a schema without the keywords below is checked in about a millisecond.
_MAX_QUICK_SCHEMA = 16 * 2**10
_MAX_SUBSCHEMAS_TIMES_TEXT = 200_000
_MAX_QUICK_INPUT = 16 * 2**10
_MAY_BE_SLOW = frozenset({"$ref", "$dynamicRef", "$recursiveRef", "pattern", "patternProperties"})


class _QuickCheck(NamedTuple):
    accepts: Callable[[str], bool]
    max_length: int


@dataclass(frozen=True)
class Verifier:
    kind: Literal["json", "choice", "grammar", "input"]
    """`input` checks a custom tool's arguments. With no `source`, they may hold any input."""
    source: str
    """This is a schema or a list of choices as JSON text, or a grammar in Lark."""
    param: str

    @cached_property
    def quick_check(self) -> _QuickCheck | None:
        if self.kind == "choice":
            return _QuickCheck(frozenset(json.loads(self.source)).__contains__, len(self.source))
        if self.kind == "input" and not self.source:
            return _QuickCheck(lambda text: input_of(text) is not None, _MAX_QUICK_INPUT)
        if self.kind != "json" or len(self.source) > _MAX_QUICK_SCHEMA:
            return None
        subschemas = [node for _, node in walk(json.loads(self.source), unused=True)]
        if not all(map(_MAY_BE_SLOW.isdisjoint, subschemas)):
            return None
        accepts = CheckedSchema(self.source, self.param).accepts
        return _QuickCheck(accepts, _MAX_SUBSCHEMAS_TIMES_TEXT // len(subschemas))

    def passes_quickly(self, text: str) -> bool:
        """Returns true if a check that the event loop can afford shows the text to be valid."""
        check = self.quick_check
        return check is not None and len(text) <= check.max_length and check.accepts(text)

    def verify(self, text: str, vocabulary: Tokens) -> None:
        """Raises `OutputRejected` if the text breaks the constraint. This may take very long."""
        if self.kind == "json":
            _schema(self.source, self.param).verify(text)
            return
        if not self._accepts(text, vocabulary):
            message = f"The model's output does not match '{self.param}'."
            raise OutputRejected(message, param=self.param)

    def _accepts(self, text: str, vocabulary: Tokens) -> bool:
        if self.kind == "choice":
            return self.passes_quickly(text)
        content = input_of(text) if self.kind == "input" else text
        return content is not None and (
            not self.source or matches(self.source, content, vocabulary)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Verifier, (self.kind, self.source, self.param)


_schema = lru_cache(32)(CheckedSchema)
