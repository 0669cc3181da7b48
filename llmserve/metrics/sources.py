"""Reads Triton's and the engines' metrics, and merges them with the frontend's."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from llmserve.logs import log
from llmserve.metrics.exposition import Family, merge, parse, with_labels
from llmserve.metrics.multiprocess import MultiprocessFolder
from llmserve.metrics.naming import Names, reconcile

ReadMetrics = Callable[[], Awaitable[str]]

_READ_SECONDS = 2


class Source(NamedTuple):
    kind: str
    read: ReadMetrics
    replica: str | None = None


class Scraper:
    def __init__(self, sources: Callable[[], list[Source]], own: Callable[[], str] = str) -> None:
        """If two kinds of source report the same series, the earlier kind's is kept."""
        self._sources = sources
        self._own = own
        self.names: Names = {}
        self._ambiguous: Mapping[str, list[str]] = {}

    async def scrape(self) -> str:
        """A source that is dead, slow or garbled is left out, and shows as down."""
        sources = self._sources()
        results = await asyncio.gather(*map(_read, sources))
        by_kind: dict[str, list[Family]] = defaultdict(list)
        up: dict[tuple[str, str], bool] = {}
        for source, families in zip(sources, results, strict=True):
            by_kind[source.kind] += families or ()
            key = source.kind, source.replica or ""
            up[key] = up.get(key, True) and families is not None
        return await asyncio.to_thread(self._merge, self._own(), by_kind, up)

    def _merge(
        self, own: str, by_kind: dict[str, list[Family]], up: Mapping[tuple[str, str], bool]
    ) -> str:
        tritons = by_kind.get("triton", []) + by_kind.get("replica", [])
        ambiguous = reconcile(by_kind.get("vllm", []), tritons, self.names)
        for name in ambiguous.keys() - self._ambiguous.keys():
            candidates = " or ".join(ambiguous[name]) or "none of them"
            advice = "give --model-name, and each model a served_model_name of its own"
            log.warning("Among Triton's models, vLLM's %r may be %s: %s", name, candidates, advice)
        self._ambiguous = ambiguous
        return merge(parse(own + _scraper_metrics(up, ambiguous)), *by_kind.values())


def folder_source(folder: MultiprocessFolder) -> Source:
    return Source("vllm", partial(asyncio.to_thread, folder.read))


def socket_sources(kind: str, folder: Path, exclude: Path | None = None) -> list[Source]:
    sockets = sorted(set(folder.glob("*.prom")) - {exclude})
    return [Source(kind, partial(_read_socket, socket)) for socket in sockets]


@contextlib.asynccontextmanager
async def http_reader(where: str | Path) -> AsyncIterator[ReadMetrics]:
    """Yields a function that reads metrics from a URL, or from an HTTP server's Unix socket."""
    is_socket = isinstance(where, Path)
    transport = httpx.AsyncHTTPTransport(uds=str(where), verify=False) if is_socket else None
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:

        async def read() -> str:
            response = await client.get("http://triton/metrics" if is_socket else str(where))
            return response.raise_for_status().text

        yield read


async def _read_socket(socket: Path) -> str:
    reader, writer = await asyncio.open_unix_connection(socket)
    with contextlib.closing(writer):
        return (await reader.read()).decode()


async def _read(source: Source) -> list[Family] | None:
    def labelled(text: str) -> list[Family]:
        families = parse(text)
        if replica := source.replica:
            with_labels(families, lambda _: {"replica": replica})
        return families

    try:
        async with asyncio.timeout(_READ_SECONDS):
            text = await source.read()
        return await asyncio.to_thread(labelled, text)
    except Exception as error:
        log.debug("A metrics source is down: %r", error)
        return None


def _scraper_metrics(up: Mapping[tuple[str, str], bool], ambiguous: Iterable[str]) -> str:
    registry = CollectorRegistry()
    new_gauge = partial(Gauge, namespace="llmserve_metrics", registry=registry)
    help_text = "Whether this scrape could read the source."
    gauge = new_gauge("source_up", help_text, ["source", "replica"])
    for labels, is_up in up.items():
        gauge.labels(*labels).set(is_up)
    help_text = "A model of vLLM's that could not be matched with one of Triton's."
    gauge = new_gauge("ambiguous_model", help_text, ["model_name"])
    for name in ambiguous:
        gauge.labels(name).set(1)
    return generate_latest(registry).decode().replace('replica="",', "")
