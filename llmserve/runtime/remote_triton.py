"""Resolves each `--triton-url` again and again, and keeps the fleet's replicas in step."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import urlsplit

from llmserve.control.fleet import Fleet
from llmserve.control.loader import Replica
from llmserve.logs import log
from llmserve.metrics.sources import http_reader
from llmserve.runtime.settings import Settings
from llmserve.triton.client import Tls, TritonClient
from llmserve.triton.security import key_header

_RESOLVE_SECONDS = 5


class Target(NamedTuple):
    address: str
    host: str | None
    """This is the name that resolved to the address, which a TLS certificate must match."""
    metrics_url: str | None


class RemoteReplicas:
    def __init__(self, settings: Settings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._found: dict[str, list[Target]] = {}
        self._open: dict[str, contextlib.AsyncExitStack] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        files = (settings.triton_ca, settings.triton_client_key, settings.triton_client_cert)
        self._tls = None
        if settings.triton_tls or any(files):
            authority, key, certificate = (file.read_bytes() if file else None for file in files)
            self._tls = Tls(authority, key, certificate)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async def follow() -> None:
            while True:
                await asyncio.sleep(_RESOLVE_SECONDS)
                await self.update()

        try:
            await self.update()
            self._tasks.add(asyncio.create_task(follow()))
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for resources in self._open.values():
                await resources.aclose()

    async def update(self) -> None:
        settings = self._settings
        for url, metrics in zip_longest(settings.triton_url, settings.triton_metrics_url):
            try:
                self._found[url] = await resolve(url, metrics)
            except (OSError, UnicodeError) as error:  # The last addresses stay in use.
                if url not in self._found:
                    log.warning("Cannot resolve %s, and will keep trying: %s", url, error)
                    self._found[url] = []
        targets = {target.address: target for found in self._found.values() for target in found}
        for address in targets.keys() - self._open.keys():
            await self._join(targets[address])
        for address in self._open.keys() - targets.keys():
            task = asyncio.create_task(self._leave(address, self._open.pop(address)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _join(self, target: Target) -> None:
        resources = self._open[target.address] = contextlib.AsyncExitStack()
        tls = self._tls and replace(self._tls, server_name=target.host)
        headers = self._settings.triton_header | key_header(self._settings.triton_api_key)
        client = TritonClient(target.address, tls, headers)
        resources.push_async_callback(client.aclose)
        metrics = None
        if target.metrics_url:
            metrics = await resources.enter_async_context(http_reader(target.metrics_url))
        self._fleet.join(Replica(target.address, client, metrics))

    async def _leave(self, address: str, resources: contextlib.AsyncExitStack) -> None:
        log.info("%s has left the pool", address)
        async with resources:
            await self._fleet.leave(address)


async def resolve(url: str, metrics_url: str | None) -> list[Target]:
    """Returns a target for each address. An http metrics URL on that host applies to each one."""
    if url.startswith("unix:"):
        return [Target(url, None, metrics_url)]
    host, _, port = url.rpartition(":")
    host = host.strip("[]")
    found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    addresses = sorted({str(address[0]) for *_, address in found})
    # A name with both kinds of address would list each replica twice.
    addresses = [a for a in addresses if ":" not in a] or [f"[{a}]" for a in addresses]
    metrics = urlsplit(metrics_url or "")
    is_per_address = metrics.scheme == "http" and metrics.hostname == host.lower()

    def metrics_of(address: str) -> str | None:
        if is_per_address:
            return metrics._replace(netloc=f"{address}:{metrics.port or 80}").geturl()
        return metrics_url if address == addresses[0] else None

    return [Target(f"{address}:{port}", host, metrics_of(address)) for address in addresses]
