"""Tunes the interpreter for a server whose event loop must never wait long."""

import contextlib
import os
import resource
import sys

from llmserve.memory import freeze_objects


def tune() -> None:
    # The event loop gives up the GIL many times a step, and by default waits 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    # In parallel, a long prompt would take every core, and a short one would pay to wake them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Each stream is a descriptor, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    freeze_objects()
