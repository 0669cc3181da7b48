"""Running until a signal, and then stopping in order."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

import uvloop
from starlette.types import ASGIApp

from llmserve.cli.listener import HttpServer

log = logging.getLogger("llmserve")

_DRAIN_SECONDS = 3


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Until the event loop takes over, SIGTERM unwinds as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    async def main() -> None:
        task = asyncio.create_task(work)

        def stop() -> None:
            if not task.cancelling():  # A second Ctrl-C must not interrupt the cleaning up.
                log.info("Stopping")
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())


@contextlib.asynccontextmanager
async def answering(
    app: ASGIApp,
    listener: socket.socket,
    log_level: str = "warning",
    end_replies: Callable[[], None] = lambda: None,
) -> AsyncIterator[None]:
    server = HttpServer(app, shutdown_seconds=_DRAIN_SECONDS + 1, log_level=log_level)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=_DRAIN_SECONDS)
        end_replies()
        await serving


@contextlib.asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
