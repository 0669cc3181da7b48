"""Defines what a check reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    message: str
    """This says what is wrong, and then what to do."""
    is_error: bool = True
    """If this is false, the finding is a warning, and the model may well load."""
    model: str | None = None
    is_note: bool = False
    """A note only informs, and is not even a warning."""

    @property
    def level(self) -> str:
        return "error" if self.is_error else "note" if self.is_note else "warning"

    def __str__(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message


def warning(message: str) -> Finding:
    return Finding(message, is_error=False)


def note(message: str) -> Finding:
    return Finding(message, is_error=False, is_note=True)
