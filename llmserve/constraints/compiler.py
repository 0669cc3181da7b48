"""Runs functions in a child process, under limits on its CPU time and memory.

A client's schema or grammar is a program for native code, which can loop, hold the GIL, fill the
memory or crash. A thread that runs it cannot be stopped, but a process can.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

_NICENESS = 5

_Result = TypeVar("_Result")


class LimitExceeded(Exception):
    """The process ran out of CPU time or memory, and has ended."""


class Compiler:
    def __init__(self, max_memory: int) -> None:
        self.seconds_left = 0.0
        """The calls that follow share this much CPU time."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(max_memory)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # It must outlast a Ctrl-C, while requests drain.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Blocks until the function has returned or raised in the child, and does the same."""
        try:
            self._connection.send((self.seconds_left, function, arguments))
            self.seconds_left, outcome = self._connection.recv()
        except (EOFError, OSError) as error:
            self._process.wait()
            raise LimitExceeded from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def kill(self) -> None:
        """Ends the process, and with it any call that another thread is waiting for."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()


def _serve(connection: Connection, max_memory: int) -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A service manager may signal every process.
    # Rust's backtrace of a client's grammar is noise in the log, but Python's own errors are not.
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(sys.stdout.fileno(), 2)
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (max_memory, max_memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, OSError, MemoryError):
        while True:
            seconds, function, arguments = connection.recv()
            # This timer counts only CPU time, and its signal ends even a loop in native code.
            signal.setitimer(signal.ITIMER_PROF, max(seconds, 0.001))
            try:
                outcome = function(*arguments)
            except MemoryError:
                raise
            except Exception as error:
                outcome = error
            connection.send((signal.setitimer(signal.ITIMER_PROF, 0)[0], outcome))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
