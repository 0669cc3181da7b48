"""Finds Triton's Python stub processes, since Triton neither reports nor replaces a dead one."""

import contextlib
import os
from pathlib import Path

from llmserve.triton.base import ModelVersion


def find_stubs(shm_prefix: str) -> dict[int, ModelVersion]:
    """Returns each stub's model by process id. `shm_prefix` says which Triton's stubs to list."""
    stubs = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            command, script, region, *_ = _arguments(int(process.name))
            if command.endswith("triton_python_backend_stub") and shm_prefix in region:
                name, version, _file = Path(script).parts[-3:]
                stubs[int(process.name)] = ModelVersion(name, version)
    return stubs


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _arguments(pid) != [""]  # A zombie has none.
    return False


def _arguments(pid: int) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
