"""Starts a headless node's process, on the engine's Python. It imports vLLM late, to report errors.

Its standard input is a socket. It writes there why it has failed, and exits when that closes.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from llmserve.logs import configure_logging, log
from llmserve.worker.node import Node


def main() -> None:
    node = Node(**json.loads(sys.argv[1]))
    configure_logging(node.log_level)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if node.log_level == "debug" else "WARNING")
    parent = socket.socket(fileno=os.dup(0))

    def report(reason: str) -> None:
        parent.sendall(f"{' '.join(reason.split())}\n".encode(errors="replace"))

    threading.Thread(target=_die_with_parent, args=(parent,), daemon=True).start()
    try:
        from llmserve.worker.engines.vllm_headless import run
        from llmserve.worker.spec import ModelSpec

        spec = ModelSpec.read(node.model, Path(node.folder))
        spec = replace(spec, arguments=spec.arguments | node.overrides)
        run(spec, on_leader_lost=lambda: report("the leader's engine has stopped"))
        report("one of vLLM's workers has stopped")
    except ModuleNotFoundError as error:
        report(f"{sys.executable} cannot import {error.name}: install it, or pass --engine-python")
    except Exception as error:
        log.debug("%s: the node failed", node.model, exc_info=True)
        report(str(error) or type(error).__name__)


def _die_with_parent(parent: socket.socket) -> NoReturn:
    with contextlib.suppress(OSError):
        parent.recv(1)
    os.killpg(os.getpid(), signal.SIGTERM)  # vLLM's workers have joined this process's group.
    os._exit(1)


if __name__ == "__main__":
    main()
