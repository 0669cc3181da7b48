"""Defines the ways in which a check can end."""

import enum
from typing import NamedTuple

_EXCERPT_LENGTH = 60


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_APPLICABLE = "not applicable"


class Result(NamedTuple):
    check: str
    outcome: Outcome
    detail: str


class Failed(Exception):
    """The server is at fault."""


class NotApplicable(Exception):
    """The server refused a field by name, or the model gave the check nothing to judge."""


def excerpt(text: str) -> str:
    """Quotes the start of a text, with no character that could disturb a terminal."""
    return repr(text if len(text) <= _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}...")
