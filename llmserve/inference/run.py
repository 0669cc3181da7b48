"""Runs a job: its choices generate side by side, and come out as one stream of events."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from llmserve.constraints.compiler import LimitExceeded
from llmserve.constraints.compiler_pool import isolated, with_compiler
from llmserve.constraints.verifier import Verifier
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
    verification can be taken back and sampled again. At most `width` choices run at once.
    """

    def __init__(
        self, job: Job, meter: RequestMeter, origin: Origin, *, streamed: bool, width: int
    ) -> None:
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
        self._checks: dict[int, asyncio.Task[None]] = {}
        """While a choice's output is being verified in another process, no event is sent."""
        self._verifying = asyncio.Lock()  # One request must not fill the compilers' queue.
        for choice in range(min(width, len(job.tasks))):
            self._start(choice)

    @property
    def usage(self) -> Usage:
        decoders = list(self._decoders.values())
        firsts = decoders[:: self._job.n]  # A prompt counts once, however many choices it has.
        cached = [first.cached_tokens for first in firsts if first.cached_tokens is not None]
        return Usage(
            sum(first.prompt_tokens for first in firsts),
            sum(decoder.tokens for decoder in decoders),
            sum(decoder.reasoning_tokens for decoder in decoders),
            sum(cached) if cached else None,
        )

    def __aiter__(self) -> "Run":
        return self

    async def __anext__(self) -> list[Event]:
        while self._checks or not (self._events and (self._streamed or not self._unfinished)):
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
        # These lead back to the run, and a cycle would keep its prompts until a full collection.
        for decoder in self._decoders.values():
            decoder.close()
        self._cancels.clear()
        self._error = None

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
            may_write = self._is_awaited and not self._checks
            if may_write and self.write_directly and self.write_directly(self._events):
                self._events.clear()
        except Exception as error:
            self._recover(choice, error)
        if (self._streamed and self._events) or self._error or not self._unfinished:
            self._is_awaited = False
            self._changed.set()

    def _advance(self, choice: int, delta: Delta) -> None:
        if delta.failure or delta.finish == "cancelled":
            raise error_for(delta, self._job.tasks[choice])
        if delta.tokens or delta.chunk:
            self._meter.token(choice)
        decoder = self._decoders[choice]
        decoder.feed(delta)
        if decoder.reason:
            self._cancels[choice]()
        elif task := decoder.continuation:
            decoder.continuation = None
            self._cancels[choice]()
            self._cancels[choice] = self._job.model.start(task, partial(self._on_delta, choice))
        if decoder.unverified and choice not in self._checks:
            self._checks[choice] = asyncio.create_task(self._check(choice, decoder))
        elif decoder.reason and choice not in self._checks:
            self._finish(decoder)

    async def _check(self, choice: int, decoder: ChoiceDecoder) -> None:
        try:
            while decoder.unverified:
                await self._verify(*decoder.unverified[0])
                del decoder.unverified[0]
            del self._checks[choice]
            if decoder.reason:
                self._finish(decoder)
        except Exception as error:
            self._recover(choice, error)
        self._is_awaited = False
        self._changed.set()

    async def _verify(self, verifier: Verifier, text: str) -> None:
        tokens = self._job.model.vocabulary.for_grammars
        try:
            async with self._verifying:
                await with_compiler(partial(isolated, verifier.verify, text, tokens))
        except LimitExceeded:
            message = f"The model's output takes too long to check against '{verifier.param}'."
            raise errors.InvalidRequest(message, param=verifier.param) from None

    def _finish(self, decoder: ChoiceDecoder) -> None:
        if decoder.reason != "length" and self._job.decoding.output.is_constrained:
            self._meter.checked("verified")
        if len(self._decoders) < len(self._job.tasks):
            self._start(len(self._decoders))
        self._unfinished -= 1

    def _recover(self, choice: int, error: Exception) -> None:
        if isinstance(error, errors.OutputRejected):
            self._resample_or_fail(choice, error)
        elif isinstance(error, errors.ServingError):
            self._fail(error)
        else:
            log.error("Decoding a reply failed", exc_info=error)
            self._fail(errors.GenerationFailed("The server could not decode the model's output."))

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
        if check := self._checks.pop(choice, None):
            check.cancel()
        self._events[:] = (event for event in self._events if event.choice != choice)
        try:
            self._start(choice)
        except errors.Unavailable as unloaded:
            self._fail(unloaded)

    def _fail(self, error: errors.ServingError) -> None:
        self._error = self._error or error
        if any(decoder.unverified for decoder in self._decoders.values()):
            self._events.clear()  # They would tell the client that unverified output is complete.
        self._cancel_all()

    def _cancel_all(self) -> None:
        for cancel in self._cancels.values():
            cancel()
        while self._checks:
            self._checks.popitem()[1].cancel()
