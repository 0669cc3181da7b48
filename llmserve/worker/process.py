"""The engine process's life: load, serve, shut down."""

import logging
import os
import socket
from pathlib import Path

from llmserve.worker import wire
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.selection import load_engine
from llmserve.worker.exposition import serve_metrics
from llmserve.worker.host import Host
from llmserve.worker.spec import LoadError, ModelSpec

log = logging.getLogger("llmserve")


async def run(launch: wire.Launch, relay: socket.socket) -> None:
    try:
        engine = await _load(launch)
    except LoadError as error:
        relay.sendall(wire.pack(wire.Kind.NOT_LOADED, payload=str(error).encode()))
        return
    metrics, aborts = (Path(launch.sockets_dir, f"{os.getpid()}.{x}") for x in ("prom", "abort"))
    labels = {"model": launch.model, "version": launch.version, "model_instance": launch.instance}
    try:
        await serve_metrics(metrics, labels)
        await Host(engine, aborts).serve(relay)
        if engine.healthy:  # A broken engine's socket stays, so that scrapes show it as down.
            metrics.unlink(missing_ok=True)
    finally:
        aborts.unlink(missing_ok=True)
        engine.close()


async def _load(launch: wire.Launch) -> Engine:
    try:
        spec = ModelSpec.read(launch.model, Path(launch.repository, launch.version))
        return await load_engine(launch.parameters, spec)
    except (LoadError, ModuleNotFoundError):
        raise
    except Exception as error:
        log.debug("%s: loading failed", launch.model, exc_info=True)
        reason = " ".join(str(error).split())
        raise LoadError(f"{type(error).__name__}: {reason}") from error
