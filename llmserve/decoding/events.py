"""Defines the events that every route encodes, and folds them into an unstreamed reply."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from llmserve.protocol.delta import Logprobs

# JSON has no -Infinity. This is the floor that OpenAI uses.
MIN_LOGPROB = -9999.0

FinishReason = Literal["stop", "length", "tool_calls"]


class TokenLogprob(Struct):
    piece: bytes
    logprob: float | None
    """The first token of an echoed prompt has no log probability."""
    top_logprobs: list[tuple[bytes, float]]


class Text(Struct, gc=False):
    choice: int
    text: str
    logprobs: list[TokenLogprob] | None = None
    """Each token's entry is sent as it arrives, even if its text is held back or dropped."""


class Reasoning(Struct, gc=False):
    choice: int
    text: str


class CallStart(Struct):
    choice: int
    index: int
    id: str
    name: str


class CallDelta(Struct, gc=False):
    choice: int
    index: int
    arguments: str


class Finish(Struct):
    choice: int
    reason: FinishReason
    stop: str | None = None
    """This is the stop string that ended the choice, if one did."""


class PromptTokens(Struct):
    """If a request asks about its tokens, this is each choice's first event."""

    choice: int
    count: int
    """Unlike `ids`, this includes the tokens of images."""
    ids: list[int]
    logprobs: list[Logprobs] | None


class OutputTokens(Struct, gc=False):
    """If a request asks about its tokens, this comes before the events that these tokens cause."""

    choice: int
    total: int
    ids: list[int]
    """A backend that answers in text gives none."""


Event = Text | Reasoning | CallStart | CallDelta | Finish | PromptTokens | OutputTokens


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    cached_tokens: int | None = None


@dataclass
class CollectedCall:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    calls: list[CollectedCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    reason: FinishReason | None = None
    stop: str | None = None


def fold(events: Iterable[Event]) -> list[Choice]:
    choices: dict[int, Choice] = {}
    for event in events:
        choice = choices.get(event.choice) or choices.setdefault(event.choice, Choice())
        match event:
            case Text():
                choice.text += event.text
                choice.logprobs += event.logprobs or ()
            case Reasoning():
                choice.reasoning += event.text
            case CallStart():
                choice.calls.append(CollectedCall(event.id, event.name))
            case CallDelta():
                choice.calls[event.index].arguments += event.arguments
            case Finish():
                choice.reason, choice.stop = event.reason, event.stop
    return [choices[index] for index in range(len(choices))]
