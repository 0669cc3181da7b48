"""Runs tasks on llmserve's own backend, over the step protocol (see `worker/steps.py`)."""

import asyncio
import contextlib
import itertools
import secrets
import zlib
from dataclasses import dataclass, field
from typing import Self

import msgspec

from llmserve.backends.frames import FrameSorter
from llmserve.logs import log
from llmserve.protocol import messages
from llmserve.protocol.adapters import AdapterReport
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Delta, Emit, failed
from llmserve.protocol.errors import ENGINE_SILENT, ENGINE_STOPPED
from llmserve.protocol.tasks import Task
from llmserve.triton.base import (
    CLOSE_SECONDS,
    ModelVersion,
    Response,
    Stream,
    Triton,
    infer,
    is_dead_stub,
)
from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import Signature, Tensor
from llmserve.worker.wire import MODEL_CHANGED, REQUEST_TENSOR, RESPONSE_TENSOR

# An open stream blocks an unload even when it is idle, so each takes requests only this long.
_STREAM_SECONDS = 1.0
# When Triton's stub is killed its requests get no error, and only a new one does, after a second.
_PING_AFTER_MISSED_HEARTBEATS = 3
_GIVE_UP_AFTER_MISSED_HEARTBEATS = 10 / messages.HEARTBEAT_SECONDS
_PING_ID = "ping"
_PING_SECONDS = 3
_MAX_BATCH, _MAX_BATCHED_BYTES = 64, 2**16
_SHUTTING_DOWN = "The server is shutting down."

_frames = msgspec.msgpack.Decoder(messages.Frame)


@dataclass(slots=True)
class _Generation:
    emit: Emit | None
    """This is None once cancelled. The entry stays until the engine confirms the abort."""
    missed_heartbeats: int = 0


@dataclass(slots=True)
class _Batch:
    request_id: str
    """Triton's log and traces show the first task's."""
    first_id: int
    tasks: list[msgspec.Raw] = field(default_factory=list)


class StepBackend:
    _batch: _Batch | None

    def __init__(self, triton: Triton, model: ModelVersion, description: bytes) -> None:
        self.card = msgspec.msgpack.decode(description, type=ModelCard)
        self.is_outdated = False
        self._checksum = zlib.crc32(description)
        self._triton = triton
        self._model = model
        self._ids = itertools.count(1)
        self._readers: dict[Stream, asyncio.Task[None]] = {}
        self._open_channel()
        self._watchdog = asyncio.create_task(self._watch())

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes(REQUEST_TENSOR) and signature.required <= {REQUEST_TENSOR}

    @staticmethod
    async def answers(triton: Triton, model: ModelVersion) -> bool:
        """Pings the engine, since Triton still reports a model as ready once that has died."""
        with contextlib.suppress(TritonError, TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                await infer(triton, model, _tensors(messages.Ping()))
                return True
        return False

    @staticmethod
    async def adapter_reports(triton: Triton, model: ModelVersion) -> list[AdapterReport]:
        """Returns a report for each of the version's instances, or none if it does not answer."""
        with contextlib.suppress(TritonError, TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                outputs = await infer(triton, model, _tensors(messages.ReportAdapters()))
                content = outputs[RESPONSE_TENSOR].content
                return msgspec.msgpack.decode(content, type=list[AdapterReport])
        return []

    @classmethod
    async def connect(cls, triton: Triton, model: ModelVersion) -> Self:
        outputs = await infer(triton, model, _tensors(messages.Describe()))
        return cls(triton, model, outputs[RESPONSE_TENSOR].content)

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def start(self, task: Task, emit: Emit) -> Cancel:
        encoded = messages.encode_task(task)
        id_ = next(self._ids)  # Nothing may fail from here on, as a batch's ids must have no gap.
        if not self._batch:
            self._batch = _Batch(task.origin.request_id, id_)
            asyncio.get_running_loop().call_soon(self._send_batch)
        self._batch.tasks.append(encoded)
        generation = self._generations[id_] = _Generation(emit)
        is_full = len(self._batch.tasks) == _MAX_BATCH or len(encoded) > _MAX_BATCHED_BYTES
        if is_full or not self.card.takes_batches:
            self._send_batch()

        def cancel() -> None:
            if generation.emit and id_ in self._generations:
                generation.emit = None
                self._send_batch()
                # Cancelling through gRPC would lose the frames that this request carries.
                self._send("", messages.Abort(self._channel, [id_]))

        return cancel

    async def is_ready(self) -> bool:
        return await self.answers(self._triton, self._model)

    def close(self) -> None:
        """Fails what still runs, and gives Triton a moment to end the streams by itself."""
        self._watchdog.cancel()
        self._send_batch()
        if running := list(self._generations):
            self._send("", messages.Abort(self._channel, running))
        for id_ in running:
            self._deliver(id_, failed("unavailable", _SHUTTING_DOWN))
        for stream in self._readers:  # A failure makes its request abort others, so this is last.
            self._retire(stream)
        asyncio.get_running_loop().call_later(CLOSE_SECONDS, self.fail_all, _SHUTTING_DOWN)

    def _open_channel(self) -> None:
        self._channel = secrets.token_hex(8)
        self._sorter = FrameSorter()
        self._generations: dict[int, _Generation] = {}
        self._batch = None
        self._stream: Stream | None = None
        self._is_pinging = False

    def fail_all(self, reason: str) -> None:
        """Fails every generation and starts a new channel, since a frame may have been lost."""
        generations, readers = self._generations, self._readers
        self._readers = {}
        self._open_channel()
        for stream, reader in readers.items():
            stream.cancel()
            reader.cancel()
        for generation in list(generations.values()):
            if generation.emit:
                generation.emit(failed("unavailable", reason))

    def _send_batch(self) -> None:
        """Sends the tasks of one turn of the event loop together, as each request costs Triton."""
        if not (batch := self._batch):
            return
        self._batch, first, tasks = None, batch.first_id, batch.tasks
        if len(tasks) == 1:
            start = messages.Start(self._channel, first, tasks[0], self._checksum)
            self._send(f"{batch.request_id}/{first}", start)
        else:
            starts = messages.StartBatch(self._channel, first, tasks, self._checksum)
            self._send(f"{batch.request_id}/{first}-{first + len(tasks) - 1}", starts)

    def _send(self, request_id: str, call: messages.EngineMessage) -> None:
        if self._stream is None:
            stream = self._stream = self._triton.stream(self._model)
            self._readers[stream] = asyncio.create_task(self._read(stream))
            asyncio.get_running_loop().call_later(_STREAM_SECONDS, self._retire, stream)
        self._stream.send(request_id, _tensors(call))

    def _retire(self, stream: Stream) -> None:
        stream.finish_sending()
        if self._stream is stream:
            self._stream = None

    async def _read(self, stream: Stream) -> None:
        try:
            async for response in stream:
                self._receive(response)
        except Exception as error:
            log.error("%s: lost the stream from Triton: %s", self._model.name, error)
            self.fail_all("The connection to Triton was lost.")
        else:
            self._readers.pop(stream, None)
            self._retire(stream)

    def _receive(self, response: Response) -> None:
        if is_dead_stub(response.error):
            log.error("%s: %s", self._model.name, response.error)
            self.fail_all(ENGINE_STOPPED)
        elif response.request_id == _PING_ID:
            self._is_pinging = False
        elif response.error:
            # An abort has no id, and nothing waits for it.
            if response.request_id:
                first, _, last = response.request_id.rpartition("/")[2].partition("-")
                failure = self._failure(response.error)
                for id_ in range(int(first), int(last or first) + 1):
                    self._deliver(id_, failure)
        elif RESPONSE_TENSOR in response.outputs:
            content = response.outputs[RESPONSE_TENSOR].content
            for frame in self._sorter.add(_frames.decode(content)):
                for id_, delta in frame.deltas:
                    self._deliver(id_, delta)
                for id_ in frame.heartbeat or ():
                    if generation := self._generations.get(id_):
                        generation.missed_heartbeats = 0

    def _deliver(self, id_: int, delta: Delta) -> None:
        if generation := self._generations.get(id_):
            if delta.finish or delta.failure:
                del self._generations[id_]
            if generation.emit:
                generation.emit(delta)

    def _failure(self, error: str) -> Delta:
        self.is_outdated |= error == MODEL_CHANGED
        if error in (ENGINE_STOPPED, MODEL_CHANGED):
            return failed("unavailable", error)
        log.error("%s: Triton refused a request: %s", self._model.name, error)
        return failed("unavailable", "Triton could not run the model.")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)
            generations = self._generations
            for generation in generations.values():
                generation.missed_heartbeats += 1
            missed = max((g.missed_heartbeats for g in generations.values()), default=0)
            if missed >= _PING_AFTER_MISSED_HEARTBEATS and not self._is_pinging:
                self._is_pinging = True
                self._send(_PING_ID, messages.Ping())
            if missed > _GIVE_UP_AFTER_MISSED_HEARTBEATS:
                log.error("%s: the engine has stopped answering", self._model.name)
                self.fail_all(ENGINE_SILENT)
            # An abort can overtake its request, on another stream or through another instance.
            elif cancelled := [id_ for id_, g in generations.items() if not g.emit]:
                self._send("", messages.Abort(self._channel, cancelled))


def _tensors(call: messages.EngineMessage) -> dict[str, Tensor]:
    content = msgspec.msgpack.encode(call)
    return {REQUEST_TENSOR: Tensor("UINT8", (len(content),), content)}
