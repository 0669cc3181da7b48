"""For engines that produce each sequence from an async generator."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from llmserve.protocol.delta import Cancel, Delta, Emit, failed

log = logging.getLogger("llmserve")


class GeneratorRunner:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, deltas: AsyncGenerator[Delta], emit: Emit) -> Cancel:
        async def forward() -> None:
            try:
                async with contextlib.aclosing(deltas):
                    async for delta in deltas:
                        # A cancellation lands only at the next wait, and output may be queued.
                        if not task.cancelling():
                            emit(delta)
            except Exception:
                log.exception("A request failed")
                if not task.cancelling():
                    emit(failed("failed", "The engine failed to generate."))

        task = asyncio.create_task(forward())
        self._running.add(task)
        task.add_done_callback(self._running.discard)

        def cancel() -> None:
            task.cancel()

        return cancel
