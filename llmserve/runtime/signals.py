"""Runs a server until SIGINT or SIGTERM, and times its graceful shutdown."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import uvloop

from llmserve.logs import discard_unread_output, log

# Ctrl-C allows only a short drain, because somebody is waiting at the terminal.
_CTRL_C_SECONDS = 3


class Shutdown:
    """Holds the deadline for running requests. SIGTERM gives them `drain_seconds`."""

    def __init__(self, drain_seconds: float) -> None:
        self.listeners: list[Callable[[int], None]] = []
        self._drain_seconds = drain_seconds
        self._deadline = math.inf

    @property
    def has_begun(self) -> bool:
        return self._deadline < math.inf

    def signalled(self, number: int) -> None:
        seconds = self._drain_seconds
        if number == signal.SIGINT:
            seconds = 0 if self.has_begun else min(seconds, _CTRL_C_SECONDS)
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        for listener in self.listeners:
            listener(number)

    async def wait_until(self, is_drained: Callable[[], bool]) -> None:
        """Waits until drained or the deadline. If no signal has come, it returns at once."""
        while time.monotonic() < self._deadline < math.inf and not is_drained():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, until the event loop takes signals over.

    SIGHUP never stops a server, so it outlives its terminal.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        yield
    discard_unread_output()  # Python exits with 120 if its last flush fails.


@contextlib.contextmanager
def on_hangup(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back on the event loop at each SIGHUP, which is ignored again afterwards."""
    loop = asyncio.get_running_loop()
    previous = signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(callback))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


def run_until_signalled(work: Coroutine[Any, Any, None], shutdown: Shutdown) -> None:
    async def main() -> None:
        task = asyncio.create_task(work)

        def stop(number: int) -> None:
            if not shutdown.has_begun:  # A second signal must not interrupt the cleaning up.
                log.info("Stopping")
                task.cancel()
            shutdown.signalled(number)

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(main())
