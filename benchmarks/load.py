"""Generates load cheaply enough to share two cores with the server."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools

from tests.e2e.harness import KEY

_CHAT = "/v1/chat/completions"

Body = dict[str, Any]


@dataclass
class Traffic:
    """Records what the clients have seen since the last `reset`."""

    events: int = 0
    gaps: list[float] = field(default_factory=list)
    first_events: list[float] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)

    def reset(self) -> None:
        self.events, self.gaps, self.first_events, self.durations = 0, [], [], []


class Client(asyncio.Protocol):
    """Sends requests over one keep-alive connection, and times their replies."""

    transport: asyncio.Transport
    may_fail = False

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    async def ask(self, request: bytes) -> None:
        self._done = asyncio.get_running_loop().create_future()
        self._sent, self._last_event = time.monotonic(), 0.0
        self.transport.write(request)
        await self._done
        self._traffic.durations.append(time.monotonic() - self._sent)

    def data_received(self, data: bytes) -> None:
        now, traffic = time.monotonic(), self._traffic
        if self._last_event:
            traffic.gaps.append(now - self._last_event)
        elif b"data: {" in data:
            traffic.first_events.append(now - self._sent)
        if events := data.count(b"data: {"):
            traffic.events += events
            self._last_event = now
        if b'{"error"' in data and not self.may_fail:
            self._end(RuntimeError(data.decode(errors="replace")[-400:]))
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self._end(None if status == 200 or self.may_fail else RuntimeError(f"status {status}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(ConnectionError("the server closed the connection"))

    def _end(self, error: Exception | None) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(error) if error else self._done.set_result(None)


def chat(content: str = "Tell me a story.", model: str = "m", **fields: Any) -> Body:
    return {"model": model, "messages": [{"role": "user", "content": content}], **fields}


def encode(body: Body, path: str = _CHAT) -> bytes:
    return post(path, json.dumps(body).encode(), "content-type: application/json")


def post(path: str, content: bytes, header: str) -> bytes:
    head = (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
        f"{header}\r\ncontent-length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


@contextlib.asynccontextmanager
async def connect(url: str, traffic: Traffic) -> AsyncIterator[Client]:
    address, loop = urlsplit(url), asyncio.get_running_loop()
    client = Client(traffic)
    client.transport, _ = await loop.create_connection(
        lambda: client, str(address.hostname), int(address.port or 80)
    )
    try:
        yield client
    finally:
        client.transport.close()


@contextlib.asynccontextmanager
async def sustained(
    url: str, body: Body, clients: int, ramp: float = 0, path: str = _CHAT
) -> AsyncIterator[Traffic]:
    """Each client repeats its request. They start over `ramp` seconds, so they end apart too."""
    traffic, request = Traffic(), encode(body, path)

    async def repeat(delay: float) -> None:
        await asyncio.sleep(delay)
        async with connect(url, traffic) as client:
            while True:
                await client.ask(request)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(repeat(ramp * n / clients)) for n in range(clients)]
        await asyncio.sleep(ramp + 0.5)
        traffic.reset()
        yield traffic
        for task in tasks:
            task.cancel()


async def burst(url: str, request: Callable[[int], bytes], clients: int, count: int = 1) -> Traffic:
    """Starts all clients at once. Each sends `count` requests, one after another."""
    traffic = Traffic()

    async def send(number: int) -> None:
        async with connect(url, traffic) as client:
            for turn in range(count):
                await client.ask(request(number * count + turn))

    await asyncio.gather(*map(send, range(clients)))
    return traffic
