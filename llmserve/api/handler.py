"""Takes an inference request through admission, its reply and its metrics, in any protocol."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from llmserve.api.auth import key_of
from llmserve.api.body import read_body
from llmserve.api.connection import Connection, connection_of
from llmserve.api.encoding import Encoder, encode_json
from llmserve.api.errors import ErrorBody, error_response
from llmserve.api.headers import priority_of, rate_limit_headers
from llmserve.api.parsing import BodyOptions
from llmserve.api.request_log import RECORD_KEY, RequestRecord
from llmserve.decoding.events import Event
from llmserve.inference.admission import Admission, AdmissionSlot
from llmserve.inference.job import Job
from llmserve.inference.run import Run
from llmserve.logs import log
from llmserve.metrics.frontend import FrontendMetrics, RequestMeter
from llmserve.protocol.errors import ServingError
from llmserve.routing.registry import ModelRegistry
from llmserve.state.base import Store

_OUTCOMES = {"invalid_request_error": "refused", "rate_limit_error": "throttled"}
_MAX_INLINE_EVENTS = 2000
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
]

# It is given a reply's last bytes before they are sent, and returns those to send.
BeforeEnd = Callable[[bytes], Awaitable[bytes]]


@dataclass(frozen=True)
class AppState:
    """Holds what all of one process's inference requests share."""

    _registry: ModelRegistry
    metrics: FrontendMetrics
    admission: Admission
    body_options: BodyOptions = field(default_factory=BodyOptions)
    store: Store | None = None
    """This is None if the server does not store responses."""

    def registry_for(self, scope: Scope) -> ModelRegistry:
        """Returns the models that the request's key may see. Routes have no other way to them."""
        return self._registry.restricted_to(key_of(scope).models)

    async def check_ready(self) -> None:
        self.admission.check_open()
        await self._registry.check_ready()


@dataclass(frozen=True)
class Endpoint:
    """Serves one inference route as an ASGI application."""

    state: AppState
    metric_label: str
    answer: Callable[["RequestHandler", bytes], Awaitable[None]]
    error_body: ErrorBody

    def add_to(self, app: FastAPI, path: str) -> None:
        self.state.metrics.routes.add(self.metric_label)
        # A plain ASGI route goes first, because FastAPI's handling would add a tenth to a request.
        app.router.routes.insert(0, Route(path, self, methods=["POST"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await RequestHandler(self, scope, receive, send).serve()


class RequestHandler:
    def __init__(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint, self.state = endpoint, endpoint.state
        self.scope, self._receive, self._send = scope, receive, send
        self.key = key = key_of(scope)
        self.meter = RequestMeter(self.state.metrics, endpoint.metric_label, key.name)
        self.slot = AdmissionSlot(self.state.admission, key, priority_of(scope, key.priority or 0))
        self.record: RequestRecord = scope[RECORD_KEY]
        self.headers: dict[str, str] = {}
        """These are added to the reply, even if it is an error."""
        self.fetched_bytes = 0
        self._stream_encoder: Encoder | None = None

    @property
    def input_bytes(self) -> int:
        """Returns the size of the body, with the images that were fetched for it."""
        return len(self.record.body) + self.fetched_bytes

    def is_streaming(self) -> bool:
        return self._stream_encoder is not None

    async def serve(self) -> None:
        slot, outcome = self.slot, "disconnected"
        try:
            try:
                slot.charge_key_limits()
            finally:
                self.headers |= rate_limit_headers(slot.quotas())
            max_bytes = self.state.body_options.max_body_bytes
            self.record.body = await read_body(self.scope, self._receive, max_bytes, slot.hold_body)
            await self._answer_while_connected()
            outcome = "success"
        except ClientDisconnect as disconnect:
            _drop_tracebacks(disconnect)
        except Exception as caught:
            outcome = _OUTCOMES.get(getattr(caught, "type", ""), "failed")
            await self._send_error(_as_serving_error(caught))
        finally:
            slot.close(self.meter.prompt_tokens + self.meter.completion_tokens)
            self._record_outcome(outcome)

    async def _answer_while_connected(self) -> None:
        async def expire_on_disconnect() -> None:
            await self._receive()  # The body has been read, so only a disconnect is left to come.
            connected.reschedule(0)

        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(expire_on_disconnect())
                try:
                    await self.slot.acquire()
                    await self._endpoint.answer(self, self.record.body)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if connected.expired():
                raise ClientDisconnect from None
            raise

    def _record_outcome(self, outcome: str) -> None:
        meter = self.meter
        meter.end(outcome)
        self.record.fields.update(
            outcome=outcome,
            model=meter.model or None,
            version=self.headers.get("x-model-version"),
            prompt_tokens=meter.prompt_tokens,
            completion_tokens=meter.completion_tokens,
            first_token_seconds=meter.first_token_seconds and round(meter.first_token_seconds, 4),
            retries=meter.retries or None,
        )

    async def run_job(
        self, job: Job, encoder: Encoder, *, stream: bool, before_end: BeforeEnd | None = None
    ) -> None:
        width = self.slot.widen(len(job.tasks), job.bytes_per_task)
        run = Run(job, self.meter, self.record.origin, streamed=stream, width=width)
        with contextlib.closing(run):
            if stream:
                await self._stream(run, encoder, before_end)
                return
            events = await anext(run)
            reply = partial(encoder.full_reply, events, run.usage)
            is_small = len(events) <= _MAX_INLINE_EVENTS and not job.tasks[0].prompt_logprobs
            body = encode_json(reply() if is_small else await asyncio.to_thread(reply))
            body = await before_end(body) if before_end else body
            await self.send_response(Response(body, media_type="application/json"))

    async def send_json(self, body: dict[str, Any]) -> None:
        await self.send_response(Response(encode_json(body), media_type="application/json"))

    async def send_response(self, response: Response) -> None:
        response.raw_headers += self._raw_headers()
        await response(self.scope, self._receive, self._send)

    def _raw_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), value.encode()) for name, value in self.headers.items()]

    async def _stream(self, run: Run, encoder: Encoder, before_end: BeforeEnd | None) -> None:
        # The headers wait for the first token, so that an earlier error gets its own HTTP status.
        first = await anext(run)
        self._stream_encoder = encoder
        headers = _STREAM_HEADERS + self._raw_headers()
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(encoder.start(run.usage) + b"".join(map(encoder.event, first)))
        if connection := connection_of(self.scope):
            run.write_directly = partial(_write_directly, connection, encoder)
        async for events in run:
            await self._write(b"".join(map(encoder.event, events)))
        ending = encoder.end(run.usage)
        await self._write(await before_end(ending) if before_end else ending, more=False)

    async def _send_error(self, error: ServingError) -> None:
        self.record.fields["error"] = error.code or error.type
        if self._stream_encoder:
            await self._write(self._stream_encoder.error(error), more=False)
        else:
            await self.send_response(error_response(error, self._endpoint.error_body))

    def _write(self, data: bytes, *, more: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": more})


def _write_directly(connection: Connection, encoder: Encoder, events: list[Event]) -> bool:
    """Writes tokens without waking a task. Returns false if the client is behind, so they queue."""
    if not connection.is_writable:
        return False
    connection.write_chunk(b"".join(map(encoder.event, events)))
    return True


def _as_serving_error(error: Exception) -> ServingError:
    if not isinstance(error, ServingError):
        log.error("A request failed", exc_info=error)
    _drop_tracebacks(error)
    if isinstance(error, ServingError):
        return error
    return ServingError("The server had an error while processing your request.")


def _drop_tracebacks(error: BaseException | None) -> None:
    """A traceback's frames hold the request, and often the error too, which makes a cycle.

    Full collections are rare here, so such cycles would pile up to gigabytes of refused bodies.
    """
    if error and error.__traceback__:
        error.__traceback__ = None
        _drop_tracebacks(error.__cause__)
        _drop_tracebacks(error.__context__)
