"""Holds the logger of every llmserve process, which writes to standard error."""

import contextlib
import logging
import os
import select

log = logging.getLogger("llmserve")


def configure_logging(level: str) -> None:
    log.handlers = [logging.StreamHandler()]
    log.setLevel(level.upper())
    log.propagate = False
    # Otherwise transformers warns that torch is missing, which only one engine needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Otherwise gRPC logs each failed TLS handshake, and buries our one line that explains them.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def discard_unread_output() -> None:
    """Points stdout and stderr at /dev/null if their terminal or pipe has closed.

    Every write to them would raise otherwise.
    """
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in outputs.poll(0):
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, descriptor)
        os.close(null)


def announce(text: str) -> None:
    """Prints a line that is no reason to stop if it cannot be written."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))
