"""Defines what the frontend needs from one version of a model on one replica."""

from typing import Protocol

from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Emit
from llmserve.protocol.tasks import Task


class CannotServe(Exception):
    """Says why a model that Triton has loaded gets no requests. Clients may see the message."""


class BaseBackend(Protocol):
    """Text and tensor backends have this in common."""

    @property
    def is_idle(self) -> bool: ...

    async def is_ready(self) -> bool: ...

    def fail_all(self, reason: str) -> None:
        """Ends every running request with an error. Clients may see `reason`."""

    def close(self) -> None:
        """Ends every running request with an error, and releases the backend's resources."""


class Backend(BaseBackend, Protocol):
    """Runs a text model's tasks on one replica."""

    card: ModelCard
    is_outdated: bool
    """Triton has reloaded the model as something that `card` does not describe."""

    def start(self, task: Task, emit: Emit) -> Cancel:
        """Starts a task. Unless it is cancelled, its last delta is a finish or a failure."""
