"""The engine's metrics, written to whoever connects to its socket.

vLLM registers its families in this process, so all of them are here, in whichever version. A socket
leaves no files to pile up, and a dead engine's gauges go with it.
"""

import asyncio
from collections.abc import Iterator, Mapping
from pathlib import Path

import prometheus_client
from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector


class _Labelled(Collector):
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        for family in REGISTRY.collect():
            # The interpreter's own families would be mistaken for the frontend's.
            if not family.name.startswith(("process_", "python_")):
                family.samples = [
                    sample._replace(labels={**self._labels, **sample.labels})
                    for sample in family.samples
                ]
                yield family


async def serve_metrics(address: Path, labels: Mapping[str, str]) -> None:
    prometheus_client.disable_created_metrics()

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(prometheus_client.generate_latest(_Labelled(labels)))
        writer.close()

    await asyncio.start_unix_server(answer, address)
