from typing import NamedTuple


class Finding(NamedTuple):
    message: str
    """What is wrong, and then what to do."""
    is_fault: bool = True
    """Otherwise it is a warning: the model may well load."""
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message


def warning(message: str) -> Finding:
    return Finding(message, is_fault=False)
