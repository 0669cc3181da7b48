"""Reading Triton's and the engines' metrics, and merging them with the frontend's."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from llmserve.metrics.exposition import Family, merge, parse, with_labels
from llmserve.metrics.multiprocess import MultiprocessFolder
from llmserve.metrics.naming import Names, reconcile

log = logging.getLogger("llmserve")

Source = Callable[[], Awaitable[str]]

_READ_SECONDS = 2
_UP = "llmserve_metrics_source_up"


class Feed(NamedTuple):
    kind: str
    read: Source
    replica: str | None = None


class Scraper:
    def __init__(self, feeds: Callable[[], Iterable[Feed]], own: Callable[[], str] = str) -> None:
        """Where two kinds of feed count the same thing, the earlier is kept."""
        self._feeds = feeds
        self._own = own
        self.names: Names = {}
        self._doubts: Mapping[str, list[str]] = {}

    async def scrape(self) -> str:
        """A source that is dead, slow or garbled is left out, and shows as down."""
        feeds = list(self._feeds())
        results = await asyncio.gather(*map(_read, feeds))
        by_kind: dict[str, list[Family]] = defaultdict(list)
        up: dict[tuple[str, str], bool] = {}
        for feed, families in zip(feeds, results, strict=True):
            by_kind[feed.kind] += families or ()
            key = feed.kind, feed.replica or ""
            up[key] = up.get(key, True) and families is not None
        return await asyncio.to_thread(self._merge, self._own(), by_kind, up)

    def _merge(
        self, own: str, by_kind: dict[str, list[Family]], up: Mapping[tuple[str, str], bool]
    ) -> str:
        tritons = by_kind.get("triton", []) + by_kind.get("replica", [])
        doubts = reconcile(by_kind.get("vllm", []), tritons, self.names)
        for name in doubts.keys() - self._doubts.keys():
            suspects = " or ".join(doubts[name]) or "none of them"
            advice = "give --model-name, and each model a served_model_name of its own"
            log.warning("Among Triton's models, vLLM's %r may be %s: %s", name, suspects, advice)
        self._doubts = doubts
        return merge(parse(own + _about_itself(up, doubts)), *by_kind.values())


def folder_feed(folder: MultiprocessFolder) -> Feed:
    return Feed("vllm", partial(asyncio.to_thread, folder.read))


def socket_feeds(kind: str, folder: Path, but: Path | None = None) -> list[Feed]:
    return [Feed(kind, partial(_read_socket, s)) for s in sorted(folder.glob("*.prom")) if s != but]


@contextlib.asynccontextmanager
async def http_source(where: str | Path) -> AsyncIterator[Source]:
    """A URL, or the Unix socket of an HTTP server."""
    is_socket = isinstance(where, Path)
    transport = httpx.AsyncHTTPTransport(uds=str(where), verify=False) if is_socket else None
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:

        async def read() -> str:
            response = await client.get("http://triton/metrics" if is_socket else str(where))
            return response.raise_for_status().text

        yield read


async def _read_socket(socket: Path) -> str:
    reader, writer = await asyncio.open_unix_connection(socket)
    try:
        return (await reader.read()).decode()
    finally:
        writer.close()


async def _read(feed: Feed) -> list[Family] | None:
    def labelled(text: str) -> list[Family]:
        families = parse(text)
        if replica := feed.replica:
            with_labels(families, lambda _: {"replica": replica})
        return families

    try:
        async with asyncio.timeout(_READ_SECONDS):
            text = await feed.read()
        return await asyncio.to_thread(labelled, text)
    except Exception as error:
        log.debug("A metrics source is down: %r", error)
        return None


def _about_itself(up: Mapping[tuple[str, str], bool], doubts: Iterable[str]) -> str:
    registry = CollectorRegistry()
    about = "Whether this scrape could read the source."
    gauge = Gauge(_UP, about, ["source", "replica"], registry=registry)
    for labels, is_up in up.items():
        gauge.labels(*labels).set(is_up)
    about = "A model of vLLM's that could not be matched with one of Triton's."
    gauge = Gauge("llmserve_metrics_ambiguous_model", about, ["model_name"], registry=registry)
    for name in doubts:
        gauge.labels(name).set(1)
    return generate_latest(registry).decode().replace('replica="",', "")
