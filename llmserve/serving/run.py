"""One job's run: its choices generate side by side, and come out as one stream of events."""

import asyncio
import logging
from functools import partial

from llmserve.generation.decoder import ChoiceDecoder
from llmserve.generation.delta import Delta
from llmserve.generation.errors import GenerationFailed, InvalidRequest, ServingError, Unavailable
from llmserve.generation.events import Event, Usage
from llmserve.metrics.frontend import RequestMeter
from llmserve.serving.job import Job

log = logging.getLogger("llmserve")

_ERRORS = {"invalid": InvalidRequest, "failed": GenerationFailed, "unavailable": Unavailable}


class Run:
    """Deltas are decoded as they arrive, so a stop string stops the engine however slow the client.

    Iterating yields all the events that are waiting. An error comes after the events before it.
    """

    def __init__(self, job: Job, meter: RequestMeter) -> None:
        self._job = job
        self._meter = meter
        self._events: list[Event] = []
        self._error: ServingError | None = None
        self._changed = asyncio.Event()
        self._unfinished = len(job.requests)
        verify = job.constraint.verify if job.constraint else None
        self._decoders = [
            ChoiceDecoder(choice, job.model.vocabulary, job.stops, verify)
            for choice in range(len(job.requests))
        ]
        self._cancels = [
            job.model.backend.start(request, partial(self._on_delta, choice))
            for choice, request in enumerate(job.requests)
        ]

    @property
    def usage(self) -> Usage:
        return Usage(self._job.prompt_tokens, sum(decoder.tokens for decoder in self._decoders))

    def __aiter__(self) -> "Run":
        return self

    async def __anext__(self) -> list[Event]:
        while not self._events:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        self._cancel_all()
        usage = self.usage
        self._meter.used(usage.prompt_tokens, usage.completion_tokens)

    def _on_delta(self, choice: int, delta: Delta) -> None:
        # The caller is delivering a frame that other requests share: nothing may escape from here.
        try:
            self._advance(choice, delta)
        except ServingError as error:
            self._fail(error)
        except Exception:
            log.exception("Decoding a reply failed")
            self._fail(GenerationFailed("The server could not decode the model's output."))
        self._changed.set()

    def _advance(self, choice: int, delta: Delta) -> None:
        if delta.failure:
            raise _ERRORS[delta.failure.kind](delta.failure.message)
        if delta.finish == "cancelled":
            raise Unavailable("The engine cancelled the request.")
        self._meter.token(choice)
        decoder = self._decoders[choice]
        decoder.feed(delta, self._events)
        if decoder.finished:
            self._unfinished -= 1
            self._cancels[choice]()

    def _fail(self, error: ServingError) -> None:
        self._error = self._error or error
        self._cancel_all()

    def _cancel_all(self) -> None:
        for cancel in self._cancels:
            cancel()
