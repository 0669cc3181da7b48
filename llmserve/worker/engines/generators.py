"""Adapts an async generator of deltas to `Engine.start`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from llmserve.protocol.delta import Cancel, Delta, Emit, failed

log = logging.getLogger("llmserve")

_running: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


def start_generator(deltas: AsyncGenerator[Delta], emit: Emit) -> Cancel:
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
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task.cancel
