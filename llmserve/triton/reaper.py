"""Runs Triton as a subreaper's child, so that none of its processes outlives the frontend.

It runs as `reaper.py SCRATCH_DIR SHM_PREFIX COMMAND...`. Its standard input is a pipe for control
requests, which closes however the frontend ends, SIGKILL included. It then stops Triton and all
its descendants, removes their files, and exits with Triton's status.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

DRAIN = b"d"  # Triton is to refuse new requests, and exit once the rest are done.
STOP = b"s"  # Triton is to stop now, but the scratch folder stays for the next one.

LEADER_PID_FILE = "leader.pid"
"""Under mpirun, the rank that serves writes its process id to this file in the scratch folder."""

# Triton unloads its models at once, but its gRPC can then take ten seconds to wind down.
_TRITON_GRACE_SECONDS = 2
_ENGINE_GRACE_SECONDS = 6
_POLL_SECONDS = 0.05

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(scratch_dir: str, shm_prefix: str, *command: str) -> int:
    prctl = ctypes.CDLL(None).prctl
    # Orphans become our children instead of init's, so they can be found and waited for.
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A service manager may signal every process at once, and there is still the cleaning up to do.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Triton, its stubs and the engines inherit this.
    pid_file = Path(scratch_dir, LEADER_PID_FILE)
    pid_file.unlink(missing_ok=True)
    triton = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        restore_signals=False,  # SIGPIPE stays ignored, as the reader of the log may go away.
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    statuses: dict[int, int] = {}
    request = draining_rank = None
    while triton.pid not in statuses and request not in (STOP, b""):
        if (request := _next_request(0.1)) == DRAIN:
            draining_rank = _drain(triton.pid, pid_file)
        if draining_rank and draining_rank not in _children(triton.pid):
            break
        _reap(statuses)
    if triton.pid not in statuses:
        os.kill(triton.pid, signal.SIGTERM)
    stopping_since = time.monotonic()
    while _reap(statuses):
        waited = time.monotonic() - stopping_since
        if waited > _ENGINE_GRACE_SECONDS:
            for child in _children(os.getpid()):
                os.kill(child, signal.SIGKILL)
        elif waited > _TRITON_GRACE_SECONDS and triton.pid not in statuses:
            os.kill(triton.pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)

    remove_shared_memory(shm_prefix)
    if _next_request(0) == b"":
        shutil.rmtree(scratch_dir, ignore_errors=True)
    status = os.waitstatus_to_exitcode(statuses[triton.pid])
    return 128 - status if status < 0 else status


def remove_shared_memory(prefix: str) -> None:
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        region.unlink(missing_ok=True)


def _drain(command_pid: int, pid_file: Path) -> int | None:
    """Tells Triton to drain. If the command is mpirun, it returns the id of the leading rank.

    SIGTERM makes mpirun kill its ranks within a second. The other ranks must not get it either:
    they wait for the leader inside their model's load, before Triton has a handler for it.
    """
    with contextlib.suppress(OSError, ValueError):
        if (leader := int(pid_file.read_text())) in _children(command_pid):
            os.kill(leader, signal.SIGTERM)
            return leader
    os.kill(command_pid, signal.SIGTERM)
    return None


def _next_request(seconds: float) -> bytes | None:
    return os.read(0, 1) if select.select([0], [], [], seconds)[0] else None


def _reap(statuses: dict[int, int]) -> bool:
    """Records the children that have exited, and says whether any remain."""
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG)) != (0, 0):
            statuses[exited[0]] = exited[1]
        return True
    return False


def _children(pid: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(parent) == pid:
                children.append(int(stat.parent.name))
    return children


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
