"""Shares compiler processes between requests, so that slow schemas delay only each other.

Work first gets a second of CPU time in the fast lane. If that is not enough, it starts again in the
slow lane. Time spent waiting for a lane does not count against either limit.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

from llmserve.constraints.compiler import Compiler, LimitExceeded
from llmserve.protocol.errors import RateLimited

_Result = TypeVar("_Result")


class Lane(NamedTuple):
    cpu_seconds: float
    max_memory: int
    threads: ThreadPoolExecutor
    idle: list[Compiler] | None
    """Without this list, no process is used twice, which returns its memory to the system."""


_SLOW_THREADS = min(4, ((os.cpu_count() or 1) + 1) // 2)
FAST = Lane(1, 2**29, ThreadPoolExecutor(4, "compiler"), [])
SLOW = Lane(10, 2**31, ThreadPoolExecutor(_SLOW_THREADS, "compiler"), None)
_QUEUE_SECONDS = 60

_call: ContextVar[Callable[..., Any] | None] = ContextVar("call", default=None)


class NotCached(Exception):
    """Work that was run by `from_cache` needs a compiler."""

    is_large = False
    """Its source is so large that the fast lane would only be held up."""


def isolated(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function in the compiler of the enclosing `with_compiler`, or else right here."""
    call = _call.get()
    return call(function, *arguments) if call else function(*arguments)


def from_cache(work: Callable[[], _Result]) -> _Result:
    """Runs `work`, and raises `NotCached` if it calls `isolated`."""

    def refuse(*_: Any) -> None:
        raise NotCached

    return _run(work, refuse)


async def with_compiler(work: Callable[[], _Result], *, is_large: bool = False) -> _Result:
    """Runs `work` in a thread, perhaps twice. Raises `LimitExceeded` if it needs too much."""
    if not is_large:
        with contextlib.suppress(LimitExceeded):
            return await _in_lane(FAST, work)
    return await _in_lane(SLOW, work)


async def _in_lane(lane: Lane, work: Callable[[], _Result]) -> _Result:
    lease = _Lease(lane)
    queued = lane.threads.submit(lease.run, work)
    # A thread that has started cannot be cancelled, so this ends only work that is still waiting.
    timer = asyncio.get_running_loop().call_later(_QUEUE_SECONDS, queued.cancel)
    try:
        return await asyncio.wrap_future(queued)
    except asyncio.CancelledError:
        lease.abandon()
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RateLimited("The server is busy compiling other schemas.") from None
    finally:
        timer.cancel()
        del queued  # It holds any error, whose traceback holds this frame.


class _Lease:
    """Holds a lane's compiler for one piece of work."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._compiler: Compiler | None = None
        self._is_abandoned = False

    def run(self, work: Callable[[], _Result]) -> _Result:
        compiler = self._compiler = self._take()
        compiler.seconds_left = self._lane.cpu_seconds
        try:
            if self._is_abandoned:
                raise LimitExceeded
            return _run(work, compiler.call)
        finally:
            self._compiler = None
            if self._lane.idle is None or self._is_abandoned or not compiler.is_alive:
                compiler.close()
            else:
                self._lane.idle.append(compiler)

    def abandon(self) -> None:
        self._is_abandoned = True
        if compiler := self._compiler:
            compiler.kill()

    def _take(self) -> Compiler:
        with contextlib.suppress(IndexError):
            while not (compiler := (self._lane.idle or []).pop()).is_alive:
                compiler.close()
            return compiler
        return Compiler(self._lane.max_memory)


def _run(work: Callable[[], _Result], call: Callable[..., Any]) -> _Result:
    context = copy_context()
    context.run(_call.set, call)
    return context.run(work)
