"""What an engine answers with. Every engine and every backend speaks in these."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from llmserve.protocol import errors

FinishReason = Literal["stop", "length", "cancelled"]


class Logprobs(Struct, array_like=True, gc=False):
    """The model's log probabilities at one position, before temperature and penalties."""

    logprob: float
    top_logprobs: list[tuple[int, float]]


FailureKind = Literal["invalid", "too_long", "failed", "unavailable"]


class Failure(Struct, frozen=True):
    kind: FailureKind
    message: str
    param: str | None = None


class Prefill(Struct, omit_defaults=True, rename={"logprobs": "scores"}):
    """What the engine learned from reading the prompt, when there was more to ask than a token."""

    tokens: int
    logprobs: list[Logprobs] | None = None
    """For each token but the first."""
    embedding: bytes | None = None
    """Little-endian float32."""


class TextChunk(Struct, array_like=True, gc=False):
    text: str
    tokens: int


class Beam(Struct, array_like=True, gc=False):
    tokens: list[int]
    score: float
    """The sum of their log probabilities."""


class Delta(Struct, array_like=True, omit_defaults=True, gc=False):
    """The progress of one sequence. A `stop` finish comes with its end token last in `tokens`."""

    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    failure: Failure | None = None
    prefill: Prefill | None = None
    chunk: TextChunk | None = None
    """In place of `tokens`, from a backend that answers in text."""
    beams: list[Beam] | None = None
    """In place of `tokens`, from a backend that has searched by itself."""

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


def failed(kind: FailureKind, message: str, param: str | None = None) -> Delta:
    return Delta([], failure=Failure(kind, message, param))


_ERRORS = {
    "invalid": errors.InvalidRequest,
    "too_long": errors.ContextExceeded,
    "failed": errors.GenerationFailed,
    "unavailable": errors.Unavailable,
}


def error_for(delta: Delta) -> errors.ServingError:
    """Returns the error for a delta that failed or was cancelled."""
    if failure := delta.failure:
        return _ERRORS[failure.kind](failure.message, param=failure.param)
    return errors.Unavailable("The engine cancelled the request.")


Emit = Callable[[Delta], None]
"""Receives a sequence's deltas, on the event loop, in order, and never before `start` returns."""

Cancel = Callable[[], None]
"""Stops a sequence. Nothing is emitted afterwards. Harmless once the sequence has ended."""
