"""Implements the engine's half of the step protocol, which sends one Triton response per step.

A Triton request starts one generation, or several that arrived together, and ends with the last. A
frame holds the deltas of all of a frontend's generations, and is sent as a response to any one of
those requests, since Triton takes about as long to pass on one token as five hundred.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from llmserve.protocol.delta import Cancel, Delta
from llmserve.protocol.messages import Abort, Frame
from llmserve.protocol.tasks import Task
from llmserve.worker.engines.base import Engine
from llmserve.worker.wire import Kind

Send = Callable[[Kind, int, bytes], None]


class _Generation(NamedTuple):
    handle: int
    cancel: Cancel


@dataclass
class _Series:
    channel: str
    id: int = field(default_factory=lambda: secrets.randbits(63))
    frames_sent: int = 0
    live: dict[int, _Generation] = field(default_factory=dict)
    unfinished: Counter[int] = field(default_factory=Counter)
    """This counts each handle's live generations."""
    deltas: list[tuple[int, Delta]] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    """These are the handles whose last delta is in `deltas`."""

    @property
    def oldest_handle(self) -> int:
        return next(iter(self.live.values())).handle


class StepMultiplexer:
    def __init__(
        self, engine: Engine, send: Send, after_step: Callable[[Callable[[], None]], object]
    ) -> None:
        self._engine = engine
        self._send = send
        self._after_step = after_step
        self._series: dict[str, _Series] = {}

    def generate(self, handle: int, channel: str, first_id: int, tasks: list[Task]) -> None:
        series = self._series.get(channel) or _Series(channel)
        ids = range(first_id, first_id + len(tasks))
        if any(id_ in series.live for id_ in ids):
            self._send(Kind.ERROR, handle, b"This generation id is already in use.")
            return
        for id_, task in zip(ids, tasks, strict=True):
            cancel = self._engine.start(task, partial(self._record, series, id_))
            series.live[id_] = _Generation(handle, cancel)
        series.unfinished[handle] = len(tasks)
        self._series[channel] = series

    def abort(self, call: Abort) -> list[int]:
        """Returns the ids that this engine does not hold."""
        series = self._series.get(call.channel)
        unknown = []
        for generation in call.ids:
            if series and generation in series.live:
                series.live[generation].cancel()
                self._record(series, generation, Delta([], "cancelled"))
            else:
                unknown.append(generation)
        return unknown

    def client_left(self, handle: int) -> None:
        """Aborts the request's whole channel, whose frames may have been lost with it."""
        for series in self._series.values():
            if any(generation.handle == handle for generation in series.live.values()):
                self.abort(Abort(series.channel, list(series.live)))

    def send_heartbeat(self) -> None:
        for series in list(self._series.values()):
            if series.live:
                self._send(Kind.POLL, series.oldest_handle, b"")
                self._send_frame(series, heartbeat=list(series.live))

    def _record(self, series: _Series, generation: int, delta: Delta) -> None:
        if not series.deltas:
            self._after_step(partial(self._flush, series))
        series.deltas.append((generation, delta))
        if delta.finish or delta.failure:
            handle = series.live.pop(generation).handle
            series.unfinished[handle] -= 1
            if not series.unfinished[handle]:
                del series.unfinished[handle]
                series.ended.append(handle)

    def _flush(self, series: _Series) -> None:
        if series.deltas:
            self._send_frame(series)

    def _send_frame(self, series: _Series, heartbeat: list[int] | None = None) -> None:
        frame = Frame(series.id, series.frames_sent, not series.live, series.deltas, heartbeat)
        payload = msgspec.msgpack.encode(frame)
        series.frames_sent += 1
        series.deltas = []
        if series.ended:
            self._send(Kind.LAST_REPLY, series.ended.pop(), payload)
            while series.ended:
                self._send(Kind.CLOSE, series.ended.pop(), b"")
        else:
            self._send(Kind.REPLY, series.oldest_handle, payload)
        if frame.is_last:
            del self._series[series.channel]
