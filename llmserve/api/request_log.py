"""What is kept of each request: its id, one line in the log, and perhaps a span."""

import contextlib
import json
import logging
import re
import secrets
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmserve.api.auth import LIVE, READY, header, key_of
from llmserve.api.tracing import Tracer
from llmserve.protocol.tasks import Origin

log = logging.getLogger("llmserve")

_RECORD = "llmserve.record"
_REQUEST_ID = re.compile(rb"[A-Za-z0-9_.:+=-]{1,128}")
_PROBES = (*LIVE, *READY, "/metrics")
_LONGEST_PATH, _LONGEST_BODY = 200, 16_384


@dataclass(frozen=True)
class LogOptions:
    lines: bool = False
    prompts: bool = False
    tracer: Tracer | None = None


@dataclass
class Record:
    origin: Origin
    facts: dict[str, Any] = field(default_factory=dict)
    body: bytes = b""


def record_of(scope: Scope) -> Record:
    record: Record = scope[_RECORD]
    return record


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp, log_options: LogOptions) -> None:
        self._app = app
        self._log_options = log_options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            await self._app(scope, receive, send)
            return
        given, tracer, began = header(scope, b"x-request-id"), self._log_options.tracer, time.time()
        request_id = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(12)
        span = tracer.start(scope) if tracer else None
        record = scope[_RECORD] = Record(Origin(request_id, span.traceparent if span else None))
        facts = record.facts
        facts.update(
            request_id=request_id, method=scope["method"], path=scope["path"][:_LONGEST_PATH]
        )

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                facts["status"] = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            facts.update(key=key_of(scope) or None, seconds=round(time.time() - began, 4))
            if span:
                span.end(facts)
                facts["trace_id"] = span.trace_id
            if self._log_options.lines and log.isEnabledFor(logging.INFO):
                self._write(record, began)

    def _write(self, record: Record, began: float) -> None:
        line = {"time": datetime.fromtimestamp(began, UTC).isoformat(timespec="milliseconds")}
        line |= {name: value for name, value in record.facts.items() if value is not None}
        if self._log_options.prompts and record.body:
            line["body"] = record.body[:_LONGEST_BODY].decode(errors="replace")
        # In ASCII, so that nothing that a client wrote can end the line or drive a terminal.
        with contextlib.suppress(OSError):
            sys.stderr.write(json.dumps(line, separators=(",", ":")) + "\n")
