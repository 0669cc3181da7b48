"""Extends uvicorn's HTTP connection with client timeouts and with writes that wake no task."""

import asyncio
import sys
from http import HTTPStatus

import msgspec
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from llmserve.api.openai.errors import error_body
from llmserve.protocol.errors import InvalidRequest

_EXTENSION = "llmserve.connection"
_MAX_HEADER_BYTES = 64 * 2**10
_HEADERS_TOO_LARGE = f"The headers are above the limit of {_MAX_HEADER_BYTES} bytes."

# All of an engine step's tokens are decoded before any is written. If the two alternated, each
# system call would push the interpreter out of the CPU's caches and wake a client.
_outbox: list[tuple[asyncio.Transport, bytes]] = []


class Connection(HttpToolsProtocol):
    timeout: float = 60
    """A client has this many seconds to send a request, and to read more of its reply."""

    _head_bytes = 0  # The parser holds at least this many bytes of headers, or of trailers.
    _is_in_body = False
    _is_receiving = False
    _receive_deadline: asyncio.TimerHandle | None = None
    _read_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._receive_deadline = self.loop.call_later(self.timeout, self._on_receive_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        for deadline in filter(None, (self._receive_deadline, self._read_deadline)):
            deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        # Any bytes stop uvicorn's idle timer, even an empty line or the rest of a refused request.
        if (self._is_receiving or not self._is_replying) and not self._receive_deadline:
            self._receive_deadline = self.loop.call_later(self.timeout, self._on_receive_timeout)
        if self._head_bytes > _MAX_HEADER_BYTES:
            self._refuse(431, _HEADERS_TOO_LARGE)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self.scope["extensions"] = {_EXTENSION: {"connection": self}}

    def on_headers_complete(self) -> None:
        # One read can hold whole headers and more, so what was parsed is measured too.
        size = len(self.parser.get_method()) + len(self.url) + len(b"  HTTP/1.1\r\n\r\n")
        size += sum(len(name) + len(value) + len(b": \r\n") for name, value in self.headers)
        if size > _MAX_HEADER_BYTES:
            self._refuse(431, _HEADERS_TOO_LARGE)
            raise InvalidRequest(_HEADERS_TOO_LARGE)  # Only an exception stops the parser.
        self._head_bytes, self._is_in_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._receive_deadline:
            self._receive_deadline.cancel()
        self._head_bytes, self._receive_deadline = 0, None
        self._is_receiving = self._is_in_body = False

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_read(sys.maxsize)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_deadline:
            self._read_deadline.cancel()

    @property
    def is_writable(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, data: bytes) -> None:
        """Queues a chunk of a started response. It is sent before any later task can write."""
        if not _outbox:
            self.loop.call_soon(_flush)
        if data:  # An empty chunk would end the response.
            _outbox.append((self.transport, b"%x\r\n%b\r\n" % (len(data), data)))

    @property
    def _is_replying(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _drop_unless_read(self, unread_before: int) -> None:
        if (unread := self.transport.get_write_buffer_size()) < unread_before:
            self._read_deadline = self.loop.call_later(self.timeout, self._drop_unless_read, unread)
        else:
            self.transport.abort()

    def _on_receive_timeout(self) -> None:
        if self._is_replying and not self._is_in_body:
            self.cycle.keep_alive = False  # The request before this one still gets its reply.
        elif self._is_receiving:
            self._refuse(408, f"The request was not sent within the limit of {self.timeout:g} s.")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        can_reply = not (self.cycle.response_started if self._is_in_body else self._is_replying)
        if can_reply and not self.transport.is_closing():
            body = msgspec.json.encode(error_body(InvalidRequest(message)))
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()


def connection_of(scope: Scope) -> Connection | None:
    """Returns the request's connection, or None under another ASGI server."""
    extension: dict[str, Connection] = scope.get("extensions", {}).get(_EXTENSION, {})
    return extension.get("connection")


def _flush() -> None:
    for transport, chunk in _outbox:
        if not transport.is_closing():
            transport.write(chunk)
    _outbox.clear()
