"""Finds Triton's Python stub processes, since Triton neither reports nor replaces a dead one."""

import contextlib
import os
import signal
import time
from pathlib import Path

from llmserve.triton.base import ModelVersion

INTERRUPT = signal.SIGRTMIN + 5
"""In a stub of the bundled Triton, this signal raises `KeyboardInterrupt`."""
# An older Triton waits for ever for a stub that dies before its model's `initialize`. So such a
# stub is killed only when it is this old, and has hung anyway.
_GRACE_SECONDS = 60
_NAME = 8  # This is the position of a stub's name in its command line.
_THREADS, _START_TIME = 17, 19  # These are positions in what `_status` returns.


def find_stubs(shm_prefix: str) -> dict[int, ModelVersion]:
    """Returns each stub's model by process id. `shm_prefix` says which Triton's stubs to list."""
    stubs = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ValueError):
            command, script, region, *_ = _arguments(int(process.name))
            if command.endswith("triton_python_backend_stub") and shm_prefix in region:
                name, version, _file = Path(script).parts[-3:]
                stubs[int(process.name)] = ModelVersion(name, version)
    return stubs


def is_running(pid: int) -> bool:
    return _arguments(pid) != [""]  # A zombie has none.


def is_stopped(pid: int) -> bool:
    """Says whether a signal or a tracer has stopped the process."""
    return _status(pid)[:1] in ([b"T"], [b"t"])


def end_stub(pid: int) -> bool:
    """Ends a stub, unless Triton would not notice that yet. Returns whether it did anything."""
    arguments, status = _arguments(pid), _status(pid)
    if len(arguments) <= _NAME or not status:
        return False
    started = int(status[_START_TIME]) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    # Triton first runs a stub under the model's own name, only to complete the config.
    is_completing = arguments[_NAME] == Path(arguments[1]).parts[-3]
    has_started = int(status[_THREADS]) > 1 and age > 1
    if is_completing and has_started and _catches(pid, INTERRUPT):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, INTERRUPT)
            os.kill(pid, signal.SIGCONT)
        return True
    if age > _GRACE_SECONDS or (has_started and not is_completing):
        _kill_with_engine(pid)
        return True
    return False


def _kill_with_engine(pid: int) -> None:
    """Kills the engine too, because one that has hung would not notice that its stub has gone."""
    processes = (int(process.name) for process in Path("/proc").glob("[0-9]*"))
    children = [child for child in processes if _status(child)[1:2] == [b"%d" % pid]]
    for process in (pid, *children):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    for child in children:
        with contextlib.suppress(ProcessLookupError):  # An engine leads a group of its workers.
            os.killpg(child, signal.SIGTERM)


def _catches(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def _status(pid: int) -> list[bytes]:
    """Returns the process's state, its parent and so on, or nothing if it has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def _arguments(pid: int) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    return [""]
