"""Runs the extra frontend processes of `--workers`, which share one port and one Triton.

The first process owns Triton, and starts the others by running this module. Each one's standard
input carries its configuration, then the keys after each reload, and closes if the first dies. It
prints a line when it is ready.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
from dataclasses import replace
from typing import Any, BinaryIO

from llmserve.backoff import Backoff
from llmserve.errors import UsageError
from llmserve.inference.keys import Keyring
from llmserve.logs import configure_logging, log
from llmserve.runtime.frontend import REMOTE_STARTUP_SECONDS, Frontend
from llmserve.runtime.listener import listen_shared
from llmserve.runtime.local_triton import connect
from llmserve.runtime.signals import Shutdown, interruptible, run_until_signalled


class Workers:
    def __init__(self, frontend: Frontend, address: tuple[Any, ...], shutdown: Shutdown) -> None:
        self._frontend = frontend
        self._address = address
        self._shutdown = shutdown
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._monitors: list[asyncio.Task[None]] = []
        shutdown.listeners.append(self._signal)

    async def start(self, unloadable: dict[str, str]) -> None:
        self._unloadable = unloadable
        numbers = range(1, self._frontend.settings.workers)
        if not all(await asyncio.gather(*map(self._spawn, numbers))):
            raise UsageError("a worker failed to start")
        self._monitors = [asyncio.create_task(self._restart_on_exit(number)) for number in numbers]

    async def aclose(self) -> None:
        for monitor in self._monitors:
            monitor.cancel()
        if not self._shutdown.has_begun:
            self._signal(signal.SIGINT)
        await asyncio.gather(*(process.wait() for process in self._processes.values()))

    def reload(self) -> None:
        """Sends every worker this process's keys, and has it load the certificate again."""
        for process in self._processes.values():
            if process.stdin and not process.stdin.is_closing():
                process.stdin.write(pickle.dumps(self._frontend.keyring))

    async def _spawn(self, number: int) -> bool:
        """Starts a worker, and returns whether it became ready."""
        process = self._processes[number] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Otherwise Ctrl-C would reach it twice.
        )
        assert process.stdin
        assert process.stdout
        arguments = replace(self._frontend, worker=number), self._address, self._unloadable
        process.stdin.write(pickle.dumps(arguments))
        return bool(await process.stdout.readline())

    async def _restart_on_exit(self, number: int) -> None:
        backoff, counters = Backoff(), self._frontend.admission().counters
        while True:
            status = await self._processes[number].wait()
            counters.clear(number)
            delay = backoff.after_failure()
            if not self._shutdown.has_begun:
                log.error("Worker %d exited with %d; restarting it in %g s", number, status, delay)
                await asyncio.sleep(delay)
            if self._shutdown.has_begun:
                return
            if await self._spawn(number):
                backoff.recovered()

    def _signal(self, number: int) -> None:
        for process in self._processes.values():
            if process.returncode is None:
                process.send_signal(number)


async def _work(
    frontend: Frontend,
    address: tuple[Any, ...],
    unloadable: dict[str, str],
    parent: BinaryIO,
    shutdown: Shutdown,
) -> None:
    arguments = parent, frontend, asyncio.get_running_loop()
    threading.Thread(target=_follow_parent, args=arguments, daemon=True).start()
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(frontend.store())
        launch = frontend.launch
        local = await stack.enter_async_context(connect(launch)) if launch else None
        fleet = await stack.enter_async_context(frontend.fleet(local))
        fleet.stored.unloadable = unloadable
        await fleet.refresh(None if local else REMOTE_STARTUP_SECONDS)
        fleet.start_polling()
        # It listens last, so that no connection comes to a worker that would refuse it.
        listener = stack.enter_context(listen_shared(address))
        await stack.enter_async_context(frontend.serving(fleet, store, listener, shutdown))
        print("ready", flush=True)
        os.dup2(2, 1)  # Nobody reads the pipe any more.
        await asyncio.Future()


def _follow_parent(parent: BinaryIO, frontend: Frontend, loop: asyncio.AbstractEventLoop) -> None:
    def reload(keyring: Keyring) -> None:
        frontend.keyring.follow(keyring)
        with contextlib.suppress(UsageError):  # The first process logs what is wrong with it.
            frontend.http.check_certificate()

    # The loop raises RuntimeError once it has closed.
    with contextlib.suppress(EOFError, pickle.UnpicklingError, RuntimeError):
        while True:
            loop.call_soon_threadsafe(reload, pickle.load(parent))
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
    with interruptible():
        # Python would abort at exit if a thread were still reading `sys.stdin` itself.
        parent = os.fdopen(0, "rb", closefd=False)
        frontend, address, unloadable = pickle.load(parent)
        configure_logging(frontend.settings.log_level)
        shutdown = Shutdown(frontend.settings.drain_seconds)
        run_until_signalled(_work(frontend, address, unloadable, parent, shutdown), shutdown)


if __name__ == "__main__":
    main()
