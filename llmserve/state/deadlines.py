"""Keeps a store that hangs from holding up requests."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from llmserve.logs import log
from llmserve.state.base import Store, StoreError, probe

_PROBE_INTERVAL_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 10

_Result = TypeVar("_Result")


class WithDeadlines:
    """Gives each call to a store a deadline, and logs failures.

    A request can do without its write, so writes have a circuit breaker: after one has timed out,
    the rest fail at once, until a probe in the background succeeds.
    """

    def __init__(self, store: Store, seconds: float = 2) -> None:
        self._store, self._seconds = store, seconds
        self._probing: asyncio.Task[None] | None = None
        self._next_log = 0.0

    async def put(self, owner: str, entries: Mapping[str, bytes]) -> None:
        if self._is_probing():
            raise StoreError("it has stopped answering")
        try:
            await self._call(self._store.put(owner, entries))
        except _TimedOut:
            if not self._is_probing():
                self._probing = asyncio.create_task(self._probe())
            raise

    async def size(self, owner: str, keys: Sequence[str]) -> int:
        return await self._call(self._store.size(owner, keys))

    async def get(self, owner: str, keys: Sequence[str]) -> list[bytes | None]:
        return await self._call(self._store.get(owner, keys))

    async def delete(self, owner: str, keys: Sequence[str]) -> None:
        await self._call(self._store.delete(owner, keys))

    async def exchange(self, reports: Mapping[str, bytes], gone: Sequence[str]) -> dict[str, bytes]:
        try:  # The caller logs a failure, because it means something else than one to store does.
            async with asyncio.timeout(self._seconds):
                return await self._store.exchange(reports, gone)
        except TimeoutError:
            raise StoreError(f"it did not answer within {self._seconds:g} seconds") from None

    async def aclose(self) -> None:
        if self._probing:
            self._probing.cancel()
        with contextlib.suppress(StoreError):
            await self._call(self._store.aclose())

    async def _call(self, call: Awaitable[_Result]) -> _Result:
        try:
            async with asyncio.timeout(self._seconds):
                return await call
        except TimeoutError:
            reason = f"it did not answer within {self._seconds:g} seconds"
            self._log(reason)
            raise _TimedOut(reason) from None
        except StoreError as error:
            self._log(str(error))
            raise

    def _is_probing(self) -> bool:
        return bool(self._probing and not self._probing.done())

    async def _probe(self) -> None:
        while True:
            try:
                await self._call(probe(self._store))
                break
            except StoreError:
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
        log.info("The store of responses answers again")

    def _log(self, reason: str) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._next_log:
            self._next_log = now + _LOG_INTERVAL_SECONDS
            log.warning("The store of responses failed: %s", reason)


class _TimedOut(StoreError):
    """The store gave no answer before the deadline."""
