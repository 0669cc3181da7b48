"""Keeps requests of different beam widths apart: TensorRT-LLM fails them if they overlap."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class BeamWidthGate:
    """Admits requests in order of arrival, so that one beam width cannot starve another."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._empty = asyncio.Event()
        self._width = self._running = 0

    @contextlib.asynccontextmanager
    async def admit(self, width: int) -> AsyncIterator[None]:
        async with self._queue:
            if self._running and width != self._width:
                await self._empty.wait()
            self._width, self._running = width, self._running + 1
            self._empty.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._empty.set()
