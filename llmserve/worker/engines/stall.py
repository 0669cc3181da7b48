"""Finding an engine that takes requests and never answers them."""

import logging

from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.tasks import Task
from llmserve.worker.engines.base import Engine

log = logging.getLogger("llmserve")


class StallWatch:
    def __init__(self, engine: Engine, most_seconds: float) -> None:
        self.card = engine.card
        self._engine = engine
        self._most_seconds = most_seconds
        self._waiting: set[Emit] = set()
        self._silent_seconds = 0.0

    @property
    def healthy(self) -> bool:
        return self._silent_seconds <= self._most_seconds and self._engine.healthy

    def tick(self, seconds: float) -> None:
        """Clients that give up do not reset the clock. Only output does."""
        self._silent_seconds += seconds if self._waiting else 0
        if self._silent_seconds > self._most_seconds:
            log.error("%s: no output for %g seconds", self.card.names[0], self._most_seconds)

    def start(self, task: Task, emit: Emit) -> Cancel:
        def heard(delta: Delta) -> None:
            self._silent_seconds = 0
            if delta.finish or delta.failure:
                self._waiting.discard(heard)
            emit(delta)

        def cancel() -> None:
            self._waiting.discard(heard)
            stop()

        self._waiting.add(heard)
        stop = self._engine.start(task, heard)
        return cancel

    def close(self) -> None:
        self._engine.close()
