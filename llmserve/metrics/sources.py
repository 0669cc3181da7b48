"""Reading Triton's and the engines' metrics, and merging them with the frontend's."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import httpx

from llmserve.metrics.exposition import Family, merge, parse

log = logging.getLogger("llmserve")

Source = Callable[[], Awaitable[str]]

_READ_SECONDS = 2
_UP = "llmserve_metrics_source_up"


class Scraper:
    def __init__(
        self,
        own: Callable[[], str] = str,
        triton: Source | None = None,
        engines_dir: Path | None = None,
    ) -> None:
        self._own = own
        self._triton = triton
        self._engines_dir = engines_dir

    async def scrape(self) -> str:
        """A source that is dead, slow or garbled is left out, and shows as down."""
        sockets = sorted(self._engines_dir.glob("*.prom")) if self._engines_dir else []
        sources: dict[str, list[Source]] = {
            "engines": [partial(_read_engine, path) for path in sockets],
            "triton": [self._triton] if self._triton else [],
        }
        results = await asyncio.gather(*(asyncio.gather(*map(_read, s)) for s in sources.values()))
        up = f"# HELP {_UP} Whether this scrape could read the source.\n# TYPE {_UP} gauge\n"
        for name, read in zip(sources, results, strict=True):
            up += f'{_UP}{{source="{name}"}} {int(None not in read)}\n' if read else ""
        theirs = [[family for one in read for family in one or ()] for read in results]
        own = self._own() + up
        return await asyncio.to_thread(lambda: merge(parse(own), *theirs))


@contextlib.asynccontextmanager
async def http_source(where: str | Path) -> AsyncIterator[Source]:
    """A URL, or the Unix socket of an HTTP server."""
    is_socket = isinstance(where, Path)
    transport = httpx.AsyncHTTPTransport(uds=str(where), verify=False) if is_socket else None
    async with httpx.AsyncClient(transport=transport) as client:

        async def read() -> str:
            response = await client.get("http://triton/metrics" if is_socket else str(where))
            return response.raise_for_status().text

        yield read


async def _read_engine(socket: Path) -> str:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        return (await reader.read()).decode()
    finally:
        writer.close()


async def _read(source: Source) -> list[Family] | None:
    try:
        async with asyncio.timeout(_READ_SECONDS):
            text = await source()
        return await asyncio.to_thread(parse, text)
    except (OSError, ValueError, httpx.HTTPError) as error:
        log.debug("A metrics source is down: %r", error)
        return None
