"""What an engine is."""

from typing import Protocol

from llmserve.generation.card import ModelCard
from llmserve.generation.delta import Cancel, Emit
from llmserve.generation.request import Request


class Engine(Protocol):
    """Made and called on the event loop."""

    card: ModelCard

    @property
    def healthy(self) -> bool: ...

    def start(self, request: Request, emit: Emit) -> Cancel:
        """Never raises: whatever goes wrong with a request is emitted as its failure."""

    def close(self) -> None: ...
