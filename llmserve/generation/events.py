"""The one event stream. Every route encodes it, and an unstreamed reply is a fold of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

Reason = Literal["stop", "length"]


class TokenScore(Struct):
    piece: bytes
    logprob: float
    likeliest: list[tuple[bytes, float]]


class Text(Struct, gc=False):
    choice: int
    text: str
    scores: list[TokenScore] | None = None
    """Sent as their tokens arrive, even while the text is held back."""


class Finish(Struct):
    choice: int
    reason: Reason


Event = Text | Finish


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Choice:
    text: str = ""
    scores: list[TokenScore] = field(default_factory=list)
    reason: Reason | None = None


def fold(events: Iterable[Event], choices: int) -> list[Choice]:
    folded = [Choice() for _ in range(choices)]
    for event in events:
        choice = folded[event.choice]
        match event:
            case Text():
                choice.text += event.text
                choice.scores += event.scores or ()
            case Finish():
                choice.reason = event.reason
    return folded
