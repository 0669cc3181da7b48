"""One request from its body to its last byte, streamed or not, whichever route it came by."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmserve.api.auth import key_of
from llmserve.api.body import read_body
from llmserve.api.connection import Connection, connection_of
from llmserve.api.encoding import Encoder
from llmserve.api.errors import error_response
from llmserve.api.parsing import BodyOptions
from llmserve.api.rate_headers import rate_limit_headers
from llmserve.api.request_log import record_of
from llmserve.decoding.events import Event
from llmserve.inference.admission import Admission, AdmissionSlot
from llmserve.inference.job import Job
from llmserve.inference.run import Run
from llmserve.metrics.frontend import FrontendMetrics, RequestMeter
from llmserve.protocol.errors import ServingError
from llmserve.routing.registry import ModelRegistry

log = logging.getLogger("llmserve")

_OUTCOMES = {"invalid_request_error": "refused", "rate_limit_error": "throttled"}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
]


@dataclass(frozen=True)
class AppState:
    """What every request for a model passes through."""

    registry: ModelRegistry
    metrics: FrontendMetrics
    admission: Admission
    body_options: BodyOptions = field(default_factory=BodyOptions)


@dataclass(frozen=True)
class Endpoint:
    state: AppState
    route: str
    answer: Callable[["RequestHandler", bytes], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        meter = RequestMeter(self.state.metrics, self.route)
        slot = AdmissionSlot(self.state.admission, key_of(scope))
        await RequestHandler(meter, slot, scope, receive, send).serve(self)


class RequestHandler:
    def __init__(
        self, meter: RequestMeter, slot: AdmissionSlot, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.meter, self.slot = meter, slot
        self.headers: dict[str, str] = {}
        """For the reply, whatever it turns out to be."""
        self.record = record_of(scope)
        self.scope, self._receive, self._send = scope, receive, send
        self._streaming: Encoder | None = None

    @property
    def has_begun(self) -> bool:
        return self._streaming is not None

    async def serve(self, endpoint: Endpoint) -> None:
        async def answer() -> None:
            await slot.acquire()
            await endpoint.answer(self, body)

        state, slot, outcome = endpoint.state, self.slot, "disconnected"
        try:
            try:
                slot.check_key()
            finally:
                self.headers |= rate_limit_headers(slot.quotas())
            largest = state.body_options.max_body_bytes
            body = await read_body(self.scope, self._receive, largest, slot.hold_body)
            self.record.body = body
            await self._while_connected(answer(), self._receive)
            outcome = "success"
        except ClientDisconnect:
            pass
        except Exception as caught:
            error = _as_serving_error(caught)
            outcome = _OUTCOMES.get(error.type, "failed")
            self.record.facts["error"] = error.code or error.type
            await self._fail(error)
        finally:
            slot.close(self.meter.prompt_tokens + self.meter.completion_tokens)
            self._account(outcome)

    def _account(self, outcome: str) -> None:
        meter = self.meter
        meter.end(outcome)
        self.record.facts.update(
            outcome=outcome,
            model=meter.model or None,
            version=self.headers.get("x-model-version"),
            prompt_tokens=meter.prompt_tokens,
            completion_tokens=meter.completion_tokens,
            first_token_seconds=meter.first_token_seconds and round(meter.first_token_seconds, 4),
            retries=meter.retries or None,
        )

    async def generate(self, job: Job, encoder: Encoder, *, stream: bool) -> None:
        with contextlib.closing(Run(job, self.meter, self.record.origin, streamed=stream)) as run:
            if stream:
                await self._stream(run, encoder)
            else:
                await self.reply(encoder.whole(await anext(run), run.usage))

    async def reply(self, body: dict[str, Any]) -> None:
        await self.respond(Response(msgspec.json.encode(body), media_type="application/json"))

    async def respond(self, response: Response) -> None:
        response.raw_headers += self._raw_headers()
        await response(self.scope, self._receive, self._send)

    def _raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), value.encode()) for name, value in self.headers.items()]

    async def _stream(self, run: Run, encoder: Encoder) -> None:
        # The header waits for the first token, so that until then an error has its own status.
        first = await anext(run)
        self._streaming = encoder
        headers = _STREAM_HEADERS + self._raw_headers()
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(encoder.opening() + b"".join(map(encoder.event, first)))
        if connection := connection_of(self.scope):
            run.shortcut = partial(_write_at_once, connection, encoder)
        async for events in run:
            await self._write(b"".join(map(encoder.event, events)))
        await self._write(encoder.closing(run.usage), more=False)

    async def _fail(self, error: ServingError) -> None:
        if self._streaming:
            await self._write(self._streaming.failure(error), more=False)
        else:
            await self.respond(error_response(self.scope, error))

    def _write(self, data: bytes, *, more: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": more})

    @staticmethod
    async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
        async def expire_on_disconnect() -> None:
            await receive()  # The body has been read, so only a disconnect is left to come.
            connected.reschedule(0)

        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(expire_on_disconnect())
                try:
                    await work
                finally:
                    watcher.cancel()
        except TimeoutError:
            if connected.expired():
                raise ClientDisconnect from None
            raise


def _write_at_once(connection: Connection, encoder: Encoder, events: list[Event]) -> bool:
    """The path of nearly every token. For a client that is behind, events wait and merge."""
    if not connection.keeps_up:
        return False
    connection.write_chunk(b"".join(map(encoder.event, events)))
    return True


def _as_serving_error(error: Exception) -> ServingError:
    if isinstance(error, ServingError):
        return error
    log.error("A request failed", exc_info=error)
    return ServingError("The server had an error while processing your request.")
