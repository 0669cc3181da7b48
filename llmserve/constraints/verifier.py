"""Checks a finished text against the whole of its constraint."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

from llmserve.constraints.grammar import Tokens, matches
from llmserve.constraints.schema import CheckedSchema
from llmserve.protocol.errors import OutputRejected

# Within these sizes, a schema without the keywords below is checked in about a millisecond.
_MAX_QUICK_SCHEMA, _MAX_QUICK_TEXT = 16 * 2**10, 32 * 2**10
_MAY_BE_SLOW = re.compile(r'"(\$(dynamic|recursive)?[rR]ef|pattern|patternProperties)":')


@dataclass(frozen=True)
class Verifier:
    kind: Literal["json", "choice", "grammar"]
    source: str
    """This is a schema or a list of choices as JSON text, or a grammar in Lark."""
    param: str

    @cached_property
    def _quick(self) -> Callable[[str], None] | None:
        if self.kind == "choice":
            return partial(self._check_choice, frozenset(json.loads(self.source)))
        if self.kind == "grammar" or len(self.source) > _MAX_QUICK_SCHEMA:
            return None
        return None if _MAY_BE_SLOW.search(self.source) else self._schema().verify

    def prepare(self) -> None:
        """Builds what `verify_if_quick` needs, so that its first call is quick too."""
        self._quick  # noqa: B018

    def verify_if_quick(self, text: str) -> bool:
        """Verifies as `verify` does if the event loop can afford it, and returns whether it did."""
        if not self._quick or len(text) > _MAX_QUICK_TEXT:
            return False
        self._quick(text)
        return True

    def verify(self, text: str, vocabulary: Tokens) -> None:
        """Raises `OutputRejected` if the text breaks the constraint."""
        if self.kind == "json":
            _cached_schema(self).verify(text)
        elif self._quick:
            self._quick(text)
        elif not matches(self.source, text, vocabulary):
            raise self._mismatch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Verifier, (self.kind, self.source, self.param)

    def _schema(self) -> CheckedSchema:
        return CheckedSchema(self.source, self.param)

    def _check_choice(self, choices: frozenset[str], text: str) -> None:
        if text not in choices:
            raise self._mismatch()

    def _mismatch(self) -> OutputRejected:
        message = f"The model's output does not match '{self.param}'."
        return OutputRejected(message, param=self.param)


_cached_schema = lru_cache(32)(Verifier._schema)
