"""What an engine is."""

from typing import Any, Protocol

from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Emit


class Engine(Protocol):
    """Made and called on the event loop."""

    card: ModelCard

    @property
    def healthy(self) -> bool: ...

    def start(self, task: Any, emit: Emit) -> Cancel:
        """Starts a task of the card's `task_type`. Errors are emitted as failures, never raised."""

    def close(self) -> None: ...
