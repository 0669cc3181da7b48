"""Runs the engine's process: loads the model, serves it, and shuts down."""

import logging
import os
import socket
from pathlib import Path

from prometheus_client import REGISTRY

from llmserve.metrics.outlet import Labelled, serve_metrics
from llmserve.worker import wire
from llmserve.worker.engines.base import Engine
from llmserve.worker.engines.selection import load_engine
from llmserve.worker.engines.stall import StallWatch
from llmserve.worker.host import Host
from llmserve.worker.spec import LoadError, ModelSpec

log = logging.getLogger("llmserve")


async def run(launch: wire.Launch, relay: socket.socket) -> None:
    try:
        engine = StallWatch(await _load(launch), launch.stall_seconds)
    except LoadError as error:
        relay.sendall(wire.pack(wire.Kind.NOT_LOADED, payload=str(error).encode()))
        return
    # The sockets are named after the stub, so they replace those of an engine that crashed.
    metrics, aborts = (Path(launch.sockets_dir, f"{os.getppid()}.{x}") for x in ("prom", "abort"))
    aborts.unlink(missing_ok=True)
    labels = {"model": launch.model, "version": launch.version, "model_instance": launch.instance}
    try:
        # The interpreter's own metrics would be mistaken for the frontend's.
        await serve_metrics(metrics, Labelled(REGISTRY, labels, but=("process_", "python_")).expose)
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
