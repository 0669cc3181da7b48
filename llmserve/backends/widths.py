"""TensorRT-LLM fails requests of different beam widths that are in flight together. No I/O."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class OneWidthAtATime:
    """In order of arrival, so that a busy width cannot starve another."""

    def __init__(self) -> None:
        self._line = asyncio.Lock()
        self._empty = asyncio.Event()
        self._width = self._running = 0

    @contextlib.asynccontextmanager
    async def turn(self, width: int) -> AsyncIterator[None]:
        async with self._line:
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
