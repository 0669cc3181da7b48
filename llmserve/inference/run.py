"""Runs a job: its choices generate side by side, and come out as one stream of events."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from llmserve.decoding.decoder import ChoiceDecoder
from llmserve.decoding.events import Event, Usage
from llmserve.inference.job import Job, reseeded
from llmserve.logs import log
from llmserve.metrics.frontend import RequestMeter
from llmserve.protocol import errors
from llmserve.protocol.delta import Cancel, Delta, error_for
from llmserve.protocol.tasks import Origin

_MAX_RESAMPLES = 2


class Run:
    """Deltas are decoded as they arrive, so a stop string stops the engine however slow the client.

    Iterating yields all the events that are waiting, and an error comes after the events before
    it. Unless the run is `streamed`, it yields once, at the end: so a choice that fails
    verification can be taken back and sampled again.
    """

    def __init__(self, job: Job, meter: RequestMeter, origin: Origin, *, streamed: bool) -> None:
        self.write_directly: Callable[[list[Event]], bool] | None = None
        """While the iterator waits, this may take the events, which saves waking a task."""
        self._is_awaited = False
        self._job = job
        self._meter = meter
        self._origin = origin
        self._streamed = streamed
        self._events: list[Event] = []
        self._error: errors.ServingError | None = None
        self._changed = asyncio.Event()
        self._unfinished = len(job.tasks)
        self._resamples: Counter[int] = Counter()
        self._decoders: dict[int, ChoiceDecoder] = {}
        self._cancels: dict[int, Cancel] = {}
        for choice in range(len(job.tasks)):
            self._start(choice)

    @property
    def usage(self) -> Usage:
        decoders = list(self._decoders.values())
        return Usage(
            sum(decoder.prompt_tokens for decoder in decoders[:: self._job.n]),
            sum(decoder.tokens for decoder in decoders),
            sum(decoder.reasoning_tokens for decoder in decoders),
        )

    def __aiter__(self) -> "Run":
        return self

    async def __anext__(self) -> list[Event]:
        while not (self._events and (self._streamed or not self._unfinished)):
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            self._is_awaited = True
            await self._changed.wait()
        events = self._events.copy()
        self._events.clear()
        return events

    def close(self) -> None:
        self._cancel_all()
        usage = self.usage
        self._meter.used(usage.prompt_tokens, usage.completion_tokens)

    def _start(self, choice: int) -> None:
        job = self._job
        task = reseeded(job.tasks[choice], self._resamples[choice] * job.n)
        task = replace(task, origin=self._origin)
        self._decoders[choice] = ChoiceDecoder(choice, task, job.decoding, self._events)
        self._cancels[choice] = job.model.start(task, partial(self._on_delta, choice))

    def _on_delta(self, choice: int, delta: Delta) -> None:
        # The caller is delivering a frame that other requests share: nothing may escape from here.
        try:
            self._advance(choice, delta)
            if self._is_awaited and self.write_directly and self.write_directly(self._events):
                self._events.clear()
        except errors.OutputRejected as error:
            self._resample_or_fail(choice, error)
        except errors.ServingError as error:
            self._fail(error)
        except Exception:
            log.exception("Decoding a reply failed")
            self._fail(errors.GenerationFailed("The server could not decode the model's output."))
        if (self._streamed and self._events) or self._error or not self._unfinished:
            self._is_awaited = False
            self._changed.set()

    def _advance(self, choice: int, delta: Delta) -> None:
        if delta.failure or delta.finish == "cancelled":
            raise error_for(delta)
        if delta.tokens or delta.chunk:
            self._meter.token(choice)
        decoder = self._decoders[choice]
        decoder.feed(delta)
        if decoder.reason:
            self._unfinished -= 1
            self._cancels[choice]()
            if decoder.reason != "length" and self._job.decoding.output.is_constrained:
                self._meter.checked("verified")

    def _resample_or_fail(self, choice: int, error: errors.OutputRejected) -> None:
        # Greedy decoding would only write the same again.
        is_greedy = self._job.tasks[choice].sampling.greedy
        if self._streamed or is_greedy or self._resamples[choice] == _MAX_RESAMPLES:
            self._meter.checked("failed")
            self._fail(error)
            return
        self._meter.checked("resampled")
        self._resamples[choice] += 1
        self._cancels[choice]()
        self._events[:] = (event for event in self._events if event.choice != choice)
        try:
            self._start(choice)
        except errors.Unavailable as unloaded:
            self._fail(unloaded)

    def _fail(self, error: errors.ServingError) -> None:
        self._error = self._error or error
        self._cancel_all()

    def _cancel_all(self) -> None:
        for cancel in self._cancels.values():
            cancel()
