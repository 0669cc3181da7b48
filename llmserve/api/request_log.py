"""Gives each request an id, and optionally a line in the log and a span."""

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

from llmserve.api.auth import key_of
from llmserve.api.headers import header
from llmserve.api.health import PROBE_PATHS
from llmserve.api.tracing import Tracer
from llmserve.logs import log
from llmserve.protocol.tasks import Origin

RECORD_KEY = "llmserve.record"
_REQUEST_ID = re.compile(rb"[A-Za-z0-9_.:+=-]{1,128}")
_PROBES = (*PROBE_PATHS, "/metrics")
_MAX_LOGGED_PATH, _MAX_LOGGED_BODY = 200, 16_384
_encode_line = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class LogOptions:
    lines: bool = False
    prompts: bool = False
    tracer: Tracer | None = None


@dataclass
class RequestRecord:
    origin: Origin
    fields: dict[str, Any] = field(default_factory=dict)
    body: bytes = b""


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
        origin = Origin(request_id, span.traceparent if span else None)
        record = scope[RECORD_KEY] = RequestRecord(origin)
        fields, path = record.fields, scope["path"][:_MAX_LOGGED_PATH]
        fields.update(request_id=request_id, method=scope["method"], path=path)

        id_headers = [(b"x-request-id", request_id.encode())]
        if header(scope, b"anthropic-version"):
            id_headers.append((b"request-id", request_id.encode()))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            key, seconds = key_of(scope), round(time.time() - began, 4)
            fields.update(key=key.number or None, key_name=key.name, seconds=seconds)
            if span:
                span.end(fields)
                fields["trace_id"] = span.trace_id
            if self._log_options.lines and log.isEnabledFor(logging.INFO):
                self._write(record, began)

    def _write(self, record: RequestRecord, began: float) -> None:
        line = {"time": datetime.fromtimestamp(began, UTC).isoformat(timespec="milliseconds")}
        line |= {name: value for name, value in record.fields.items() if value is not None}
        if self._log_options.prompts and record.body:
            line["body"] = record.body[:_MAX_LOGGED_BODY].decode(errors="replace")
        # The line is ASCII, so that a client's text cannot end it or control a terminal.
        with contextlib.suppress(OSError):
            sys.stderr.write(_encode_line(line) + "\n")
