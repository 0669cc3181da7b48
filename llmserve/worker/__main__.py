"""The engine process, from its launch by the relay to its exit."""

import asyncio
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import msgspec

from llmserve.worker import wire
from llmserve.worker.engines.base import Engine, LoadError, ModelSpec
from llmserve.worker.engines.selection import load_engine
from llmserve.worker.exposition import serve_metrics
from llmserve.worker.host import Host

log = logging.getLogger("llmserve")

_SHUTDOWN_SECONDS = 3


class Launch(msgspec.Struct):
    socket: int
    model: str
    version: str
    instance: str
    repository: str
    parameters: dict[str, str]
    sockets_dir: str
    log_level: str


async def run(launch: Launch, relay: socket.socket) -> None:
    try:
        engine = _load(launch)
    except LoadError as error:
        relay.sendall(wire.pack(wire.Kind.NOT_LOADED, payload=str(error).encode()))
        return
    metrics, aborts = (Path(launch.sockets_dir, f"{os.getpid()}.{x}") for x in ("prom", "abort"))
    labels = {"model": launch.model, "version": launch.version, "model_instance": launch.instance}
    try:
        async with await serve_metrics(metrics, labels):
            await Host(engine, aborts).serve(relay)
    finally:
        metrics.unlink(missing_ok=True)
        aborts.unlink(missing_ok=True)
        engine.close()


def _load(launch: Launch) -> Engine:
    try:
        spec = ModelSpec.read(launch.model, Path(launch.repository, launch.version))
        return load_engine(launch.parameters, spec)
    except LoadError:
        raise
    except Exception as error:
        log.debug("%s: loading failed", launch.model, exc_info=True)
        reason = " ".join(str(error).split())
        raise LoadError(f"{type(error).__name__}: {reason}") from error


def _die_with_relay(relay: socket.socket) -> None:
    """Loading blocks the main thread for minutes, and shutting down can hang."""
    poll = select.poll()
    poll.register(relay, select.POLLRDHUP)
    poll.poll()
    time.sleep(_SHUTDOWN_SECONDS)
    _exit_with_workers()


def _exit_with_workers() -> None:
    # The relay made this process the leader of a group, which vLLM's workers have joined. Not
    # SIGKILL: Python's resource tracker has to outlive them, to remove their shared memory.
    os.killpg(os.getpid(), signal.SIGTERM)
    os._exit(1)


def _configure_logging(level: str) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(level.upper())
    log.propagate = False
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if level == "debug" else "WARNING")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    _configure_logging(launch.log_level)
    relay = socket.socket(fileno=launch.socket)
    relay.set_inheritable(False)

    threading.Thread(target=_die_with_relay, args=(relay.dup(),), daemon=True).start()
    try:
        asyncio.run(run(launch, relay))
    except Exception:
        log.exception("%s: the engine failed", launch.model)
    finally:
        _exit_with_workers()


if __name__ == "__main__":
    main()
