"""Writes a process's metrics to whoever connects to its Unix socket.

vLLM registers its families in the engine's process, so any vLLM release's are there. A
socket leaves no files to pile up, and a dead process's gauges go with it.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import prometheus_client
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector


class LabelledRegistry(Collector):
    def __init__(
        self, registry: CollectorRegistry, labels: Mapping[str, str], exclude: tuple[str, ...] = ()
    ) -> None:
        prometheus_client.disable_created_metrics()
        self._registry, self._labels, self._exclude = registry, labels, exclude

    def collect(self) -> Iterator[Metric]:
        ours = dict(self._labels)
        for family in self._registry.collect():
            if not family.name.startswith(self._exclude):
                family.samples = [s._replace(labels=ours | s.labels) for s in family.samples]
                yield family

    def expose(self) -> str:
        return prometheus_client.generate_latest(self).decode()


async def serve_metrics(address: Path, expose: Callable[[], str]) -> asyncio.Server:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(expose().encode())
        writer.close()

    return await asyncio.start_unix_server(answer, address)
