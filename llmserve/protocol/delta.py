"""Defines the deltas in which every engine and every backend reports a task's progress."""

import asyncio
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from llmserve.protocol import errors
from llmserve.protocol.tasks import Generate, Task

FinishReason = Literal["stop", "length", "cancelled"]

GRAMMAR_FAILED = (
    "The request's grammar or schema reached a point where it allows no token, or is too complex to"
    " enforce."
)


class Logprobs(Struct, array_like=True, omit_defaults=True, gc=False):
    """Holds the model's log probabilities at one position, before temperature and penalties."""

    logprob: float
    top_logprobs: list[tuple[int, float]]
    rank: int | None = None
    """The likeliest token has rank 1. Engines need to give this only for a prompt's tokens."""


FailureKind = Literal["invalid", "too_long", "failed", "unavailable"]


class Failure(Struct, frozen=True):
    kind: FailureKind
    message: str
    param: str | None = None


class Prefill(Struct, omit_defaults=True, rename={"logprobs": "scores"}):
    """Holds what the engine computed from the prompt: its length, and what was asked for."""

    tokens: int
    logprobs: list[Logprobs] | None = None
    """There is one for each token but the first."""
    embedding: bytes | None = None
    """The values are little-endian float32."""
    cached_tokens: int | None = None
    """This many tokens came from the prefix cache. It is None if the engine does not say."""
    logits: bytes | None = None
    """There is one little-endian float32 for each label, before any sigmoid or softmax."""


class TextChunk(Struct, array_like=True, gc=False):
    text: str
    tokens: int


class Beam(Struct, array_like=True, gc=False):
    tokens: list[int]
    score: float
    """This is the sum of the tokens' log probabilities."""


class Delta(Struct, array_like=True, omit_defaults=True, gc=False):
    """Holds one sequence's progress. With a `stop` finish, `tokens` ends in the end token."""

    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    failure: Failure | None = None
    prefill: Prefill | None = None
    chunk: TextChunk | None = None
    """A backend that answers in text sends this in place of `tokens`."""
    beams: list[Beam] | None = None
    """A backend that runs its own beam search sends these in place of `tokens`."""

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


def failed(kind: FailureKind, message: str, param: str | None = None) -> Delta:
    return Delta([], failure=Failure(kind, message, param))


def refused(error: errors.InvalidRequest, param: str) -> Delta:
    kind: FailureKind = "too_long" if isinstance(error, errors.ContextExceeded) else "invalid"
    return failed(kind, error.message, param)


_ERRORS = {
    "invalid": errors.InvalidRequest,
    "too_long": errors.ContextExceeded,
    "failed": errors.GenerationFailed,
    "unavailable": errors.Unavailable,
}


def error_for(delta: Delta, task: Task | None = None) -> errors.ServingError:
    """Returns the error for a delta that failed or was cancelled."""
    if failure := delta.failure:
        if failure.message in (errors.ENGINE_STOPPED, errors.ENGINE_SILENT) and _is_risky(task):
            return errors.EngineLost(failure.message)
        return _ERRORS[failure.kind](failure.message, param=failure.param)
    return errors.Unavailable("The engine cancelled the request.")


def _is_risky(task: Task | None) -> bool:
    """An engine runs these parts of a task as programs, or gives them memory that has no limit."""
    return isinstance(task, Generate) and bool(
        task.is_constrained or task.images or task.prompt_logprobs
    )


Emit = Callable[[Delta], None]
"""Receives a sequence's deltas, on the event loop, in order, and never before `start` returns."""

Cancel = Callable[[], object]
"""Stops a sequence. Nothing is emitted afterwards. It is harmless once the sequence has ended."""


async def last_delta(start: Callable[[Task, Emit], Cancel], task: Task) -> Delta:
    """Runs a task to its end and returns its last delta, or raises the error that ended it."""
    deltas: asyncio.Queue[Delta] = asyncio.Queue()
    cancel = start(task, deltas.put_nowait)
    try:
        while not (delta := await deltas.get()).is_last:
            pass
    finally:
        cancel()
    if delta.failure or delta.finish == "cancelled":
        raise error_for(delta)
    return delta
