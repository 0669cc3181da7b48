"""Defines the interface that every engine implements."""

from typing import Any, Protocol

from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Emit


class Engine(Protocol):
    """An engine is created and called on the event loop, so its methods must not block."""

    card: ModelCard

    @property
    def healthy(self) -> bool: ...

    def start(self, task: Any, emit: Emit) -> Cancel:
        """Starts a task of the card's `task_type`. Errors are emitted as failures, never raised."""

    def close(self) -> None: ...
