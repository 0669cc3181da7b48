"""Detects an engine that takes requests and never answers them."""

from llmserve.logs import log
from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.tasks import Task
from llmserve.worker.engines.base import Engine


class StallDetector:
    def __init__(self, engine: Engine, timeout_seconds: float) -> None:
        self.card = engine.card
        self._engine = engine
        self._timeout_seconds = timeout_seconds
        self._waiting: set[Emit] = set()
        self._silent_seconds = 0.0

    @property
    def healthy(self) -> bool:
        return self._silent_seconds <= self._timeout_seconds and self._engine.healthy

    def tick(self, seconds: float) -> None:
        """Advances the clock. Only output resets it, and not a client that gives up."""
        self._silent_seconds += seconds if self._waiting else 0
        if self._silent_seconds > self._timeout_seconds:
            log.error("%s: no output for %g seconds", self.card.names[0], self._timeout_seconds)

    def start(self, task: Task, emit: Emit) -> Cancel:
        def on_delta(delta: Delta) -> None:
            self._silent_seconds = 0
            if delta.finish or delta.failure:
                self._waiting.discard(on_delta)
            emit(delta)

        def cancel() -> None:
            self._waiting.discard(on_delta)
            stop()

        self._waiting.add(on_delta)
        stop = self._engine.start(task, on_delta)
        return cancel

    def close(self) -> None:
        self._engine.close()
