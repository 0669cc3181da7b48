"""Reading Triton's and the engines' metrics, and merging them with the frontend's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import httpx

from llmserve.metrics.exposition import Family, merge, parse
from llmserve.metrics.frontend import FrontendMetrics

log = logging.getLogger("llmserve")

_READ_SECONDS = 2


class Scraper:
    def __init__(self, own: FrontendMetrics, triton_socket: Path, engines_dir: Path) -> None:
        self._own = own
        self._engines_dir = engines_dir
        transport = httpx.AsyncHTTPTransport(uds=str(triton_socket), verify=False)
        self._triton = httpx.AsyncClient(transport=transport)

    async def scrape(self) -> str:
        """A source that is dead, slow or garbled is left out, and shows as down."""
        sockets = sorted(self._engines_dir.glob("*.prom"))
        triton, *engines = await asyncio.gather(
            _read(self._read_triton), *(_read(partial(_read_engine, path)) for path in sockets)
        )
        self._own.source_up.labels("triton").set(triton is not None)
        self._own.source_up.labels("engines").set(bool(engines) and None not in engines)
        from_engines = [family for families in engines for family in families or ()]
        return await asyncio.to_thread(
            lambda: merge(from_engines, triton or (), parse(self._own.expose()))
        )

    async def aclose(self) -> None:
        await self._triton.aclose()

    async def _read_triton(self) -> str:
        response = await self._triton.get("http://triton/metrics")
        return response.raise_for_status().text


async def _read_engine(socket: Path) -> str:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        return (await reader.read()).decode()
    finally:
        writer.close()


async def _read(source: Callable[[], Awaitable[str]]) -> list[Family] | None:
    try:
        async with asyncio.timeout(_READ_SECONDS):
            text = await source()
        return await asyncio.to_thread(parse, text)
    except (OSError, ValueError, httpx.HTTPError) as error:
        log.debug("A metrics source is down: %r", error)
        return None
