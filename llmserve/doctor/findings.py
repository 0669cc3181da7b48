"""Defines what a check reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    message: str
    """This says what is wrong, and then what to do."""
    is_error: bool = True
    """If this is false, the finding is a warning, and the model may well load."""
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message


def warning(message: str) -> Finding:
    return Finding(message, is_error=False)
