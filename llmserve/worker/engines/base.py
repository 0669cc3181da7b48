"""Defines the interface that every engine implements."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from pathlib import Path
from typing import Any, Protocol

from llmserve.logs import log
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Delta, Emit, failed

_running: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
    return task


def start_generator(deltas: AsyncGenerator[Delta], emit: Emit) -> Cancel:
    """Adapts an async generator of deltas to `Engine.start`."""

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

    task = in_background(forward())
    return task.cancel


class Engine(Protocol):
    """An engine is created and called on the event loop, so its methods must not block."""

    card: ModelCard

    @property
    def healthy(self) -> bool: ...

    def start(self, task: Any, emit: Emit) -> Cancel:
        """Starts a task of the card's `task_type`. Errors are emitted as failures, never raised."""

    def close(self) -> None: ...


class AdapterStore(Protocol):
    """An engine that can change its LoRA adapters as it runs has one, as `adapter_store`."""

    async def add(self, id_: str, folder: Path) -> None:
        """Lets tasks give `id_` as their adapter. If it raises an error, nothing has changed."""

    async def remove(self, id_: str) -> None:
        """Frees an adapter that no task is using."""


def adapter_store_of(engine: Engine) -> AdapterStore | None:
    return getattr(engine, "adapter_store", None)
