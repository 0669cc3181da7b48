"""uvicorn's connection, with what ASGI lacks: a way to write without waking a task."""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_EXTENSION = "llmserve.connection"

# A step's tokens are all decoded and then all written. Taking turns, the system calls would push
# the interpreter out of the processor's caches, and wake a client for each one.
_outbox: list[tuple[asyncio.Transport, bytes]] = []


class Connection(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {_EXTENSION: {"connection": self}}

    @property
    def keeps_up(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked response that has begun, before any task that wakes later can."""
        if not _outbox:
            self.loop.call_soon(_flush)
        if data:  # An empty chunk would end it.
            _outbox.append((self.transport, b"%x\r\n%b\r\n" % (len(data), data)))


def _flush() -> None:
    for transport, chunk in _outbox:
        if not transport.is_closing():
            transport.write(chunk)
    _outbox.clear()


def connection_of(scope: Scope) -> Connection | None:
    """None under any other server."""
    return scope.get("extensions", {}).get(_EXTENSION, {}).get("connection")  # type: ignore[no-any-return]
