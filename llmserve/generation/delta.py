"""What an engine answers with. Every engine and every backend speaks in these."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "cancelled"]


class Score(Struct, array_like=True, gc=False):
    """The model's log probabilities at one position, before temperature, penalties and masks."""

    logprob: float
    likeliest: list[tuple[int, float]]


class Failure(Struct, frozen=True):
    kind: Literal["invalid", "failed", "unavailable"]
    message: str


class Delta(Struct, array_like=True, omit_defaults=True, gc=False):
    """The progress of one sequence. A `stop` finish comes with its end token last in `tokens`."""

    tokens: list[int]
    finish: FinishReason | None = None
    scores: list[Score] | None = None
    failure: Failure | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


def failed(kind: Literal["invalid", "failed", "unavailable"], message: str) -> Delta:
    return Delta([], failure=Failure(kind, message))


Emit = Callable[[Delta], None]
"""Receives a sequence's deltas, on the event loop, in order, and never before `start` returns."""

Cancel = Callable[[], None]
"""Stops a sequence. Nothing is emitted afterwards. Harmless once the sequence has ended."""
