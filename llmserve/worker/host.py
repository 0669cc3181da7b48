"""Loads the engine, and then passes messages between it and the relay."""

import asyncio
import os
import socket
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import assert_never

import msgspec
from prometheus_client import REGISTRY

from llmserve.logs import log
from llmserve.memory import freeze_objects, release_free_memory
from llmserve.metrics.exporter import LabelledRegistry, serve_metrics
from llmserve.protocol.adapters import AdapterReport
from llmserve.protocol.messages import (
    HEARTBEAT_SECONDS,
    Abort,
    Describe,
    EngineMessage,
    Ping,
    ReportAdapters,
    Start,
    StartBatch,
)
from llmserve.protocol.tasks import Task
from llmserve.worker import wire
from llmserve.worker.aborts import AbortForwarder
from llmserve.worker.adapters.follower import AdapterFollower
from llmserve.worker.engines.base import Engine, adapter_store_of
from llmserve.worker.engines.selection import load_engine
from llmserve.worker.engines.stall import StallDetector
from llmserve.worker.placement import Instance
from llmserve.worker.spec import LoadError, ModelSpec
from llmserve.worker.steps import StepMultiplexer
from llmserve.worker.stock import StockCalls
from llmserve.worker.wire import Kind

_calls: msgspec.msgpack.Decoder[EngineMessage] = msgspec.msgpack.Decoder(EngineMessage)


async def run(launch: wire.Launch, relay: socket.socket) -> None:
    try:
        loaded = await _load(launch)
    except LoadError as error:
        relay.sendall(wire.pack(wire.Kind.NOT_LOADED, payload=str(error).encode()))
        return
    follower = await _follow_adapters(loaded, launch)
    engine = StallDetector(follower or loaded, launch.stall_seconds)
    freeze_objects()
    release_free_memory()
    # The sockets are named after the stub, so they replace those of an engine that crashed.
    metrics, aborts = (Path(launch.sockets_dir, f"{os.getppid()}.{x}") for x in ("prom", "abort"))
    aborts.unlink(missing_ok=True)
    labels = {"model": launch.model, "version": launch.version, "model_instance": launch.instance}
    try:
        # The interpreter's own metrics would be mistaken for the frontend's.
        registry = LabelledRegistry(REGISTRY, labels, exclude=("process_", "python_"))
        _server = await serve_metrics(metrics, registry.expose)  # uvloop keeps no reference to it.
        await Host(engine, aborts, follower.reports if follower else list).serve(relay)
        if engine.healthy:  # A broken engine's socket stays, so that scrapes show it as down.
            metrics.unlink(missing_ok=True)
    finally:
        aborts.unlink(missing_ok=True)
        engine.close()


async def _load(launch: wire.Launch) -> Engine:
    try:
        spec = ModelSpec.read(launch.model, Path(launch.repository, launch.version))
        instance = Instance(launch.position, launch.gpu)
        engine = await load_engine(launch.parameters, replace(spec, instance=instance))
        engine.card = msgspec.structs.replace(
            engine.card,
            reasoning_parser=spec.reasoning_parser,
            takes_batches=launch.is_only_instance,
        )
        return engine
    except (LoadError, ModuleNotFoundError):
        raise
    except Exception as error:
        log.debug("%s: loading failed", launch.model, exc_info=True)
        reason = " ".join(str(error).split())
        raise LoadError(f"{type(error).__name__}: {reason}") from error


async def _follow_adapters(engine: Engine, launch: wire.Launch) -> AdapterFollower | None:
    if not (store := adapter_store_of(engine)):
        return None
    scratch = Path(launch.sockets_dir, f"{os.getppid()}.adapters")
    repository = launch.whole_repository or Path(launch.repository).parent
    version_folder = Path(repository, launch.model, launch.version)
    follower = AdapterFollower(engine, store, version_folder, scratch)
    await follower.follow()
    return follower


class Host(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(
        self,
        engine: StallDetector,
        aborts_address: Path,
        adapter_reports: Callable[[], list[AdapterReport]],
    ) -> None:
        self._adapter_reports = adapter_reports
        self._engine = engine
        self._description = msgspec.msgpack.encode(engine.card, order="deterministic")
        self._checksum = zlib.crc32(self._description)
        self._tasks = msgspec.msgpack.Decoder(engine.card.task_type)
        self._unpacker = wire.Unpacker()
        self._steps = StepMultiplexer(engine, self._send, asyncio.get_running_loop().call_soon)
        self._stock = StockCalls(engine, self._send)
        self._aborts = AbortForwarder(aborts_address, self._steps.abort)
        self._disconnected = asyncio.Event()

    async def serve(self, relay: socket.socket) -> None:
        """Returns once the relay has gone or the engine has broken."""
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=relay)
        self._send(Kind.LOADED, 0, b"")
        disconnected = asyncio.ensure_future(self._disconnected.wait())
        while not disconnected.done() and self._engine.healthy:
            self._send(Kind.ALIVE, 0, b"")
            self._steps.send_heartbeat()
            self._stock.send_heartbeat()
            await asyncio.wait([disconnected], timeout=HEARTBEAT_SECONDS)
            self._engine.tick(HEARTBEAT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()

    def data_received(self, data: bytes) -> None:
        for kind, handle, payload in self._unpacker.feed(data):
            if kind == Kind.CALL:
                self._answer(handle, payload)
            elif kind == Kind.STOCK_CALL:
                self._stock.generate(handle, payload)
            else:
                self._steps.client_left(handle)
                self._stock.client_left(handle)

    def _answer(self, handle: int, payload: bytes) -> None:
        try:
            self._dispatch(handle, _calls.decode(payload))
        except msgspec.MsgspecError as error:
            self._send(Kind.ERROR, handle, f"Invalid request: {error}".encode())

    def _dispatch(self, handle: int, call: EngineMessage) -> None:
        match call:
            case Start() | StartBatch() if call.card_checksum != self._checksum:
                self._send(Kind.ERROR, handle, wire.MODEL_CHANGED.encode())
            case Start():
                self._steps.generate(handle, call.channel, call.id, [self._decode(call.task)])
            case StartBatch():
                tasks = list(map(self._decode, call.tasks))
                self._steps.generate(handle, call.channel, call.first_id, tasks)
            case Abort():
                self._aborts.forward(call.channel, self._steps.abort(call))
                self._send(Kind.CLOSE, handle, b"")
            case Describe():
                self._send(Kind.LAST_REPLY, handle, self._description)
            case Ping():
                self._send(Kind.LAST_REPLY, handle, msgspec.msgpack.encode({}))
            case ReportAdapters():
                self._send(Kind.LAST_REPLY, handle, msgspec.msgpack.encode(self._adapter_reports()))
            case _:
                assert_never(call)

    def _decode(self, encoded: msgspec.Raw) -> Task:
        task: Task = self._tasks.decode(encoded)
        log.debug("%s: %s begins", self._engine.card.names[0], task.origin.request_id)
        return task

    def _send(self, kind: Kind, handle: int, payload: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.pack(kind, handle, payload))
