"""What the rest of the frontend needs from a backend."""

from typing import Protocol

from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Emit
from llmserve.protocol.tasks import Task


class CannotServe(Exception):
    """Why a model that Triton has loaded gets no requests. Safe to tell a client."""


class Backend(Protocol):
    card: ModelCard
    is_outdated: bool
    """The model was reloaded as something that `card` does not describe."""

    @property
    def is_idle(self) -> bool: ...

    def start(self, task: Task, emit: Emit) -> Cancel:
        """Unless it is cancelled, every sequence ends in a finish or a failure."""

    async def is_ready(self) -> bool: ...

    def fail_all(self, reason: str) -> None:
        """Ends every sequence that is running. `reason` is told to clients."""

    def close(self) -> None:
        """Fails all, for good."""
