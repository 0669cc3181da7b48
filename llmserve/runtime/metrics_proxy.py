"""Runs `llmserve metrics-proxy`, which serves Triton's and vLLM's metrics merged."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from llmserve.api.health import create_health_app
from llmserve.errors import UsageError
from llmserve.logs import announce
from llmserve.metrics.multiprocess import MultiprocessFolder
from llmserve.metrics.naming import Names
from llmserve.metrics.sources import Scraper, Source, folder_source, http_reader
from llmserve.repository.reader import model_folders, read_mapping, versions_in
from llmserve.runtime.layers import key_values
from llmserve.runtime.listener import HttpServer, listen, url_of
from llmserve.runtime.settings import metrics_url
from llmserve.runtime.signals import Shutdown, interruptible, run_until_signalled

_REREAD_SECONDS = 30


def run_proxy(
    urls: list[str],
    folder: Path | None,
    pairs: list[str],
    repository: Path | None,
    host: str,
    port: int,
) -> None:
    try:
        urls = list(dict.fromkeys(map(metrics_url, urls)))
    except ValueError as error:
        raise UsageError(f"--triton-metrics-url: {error}") from error
    if folder and len(urls) > 1:
        raise UsageError("--multiproc-dir belongs to one Triton: run a proxy beside each replica")
    if folder and not folder.is_dir():
        raise UsageError(f"--multiproc-dir: {folder} is not a folder")
    read_names = functools.partial(_names, key_values(pairs, "--model-name"), repository)
    with interruptible(), listen(host, port) as listener:
        run_until_signalled(_serve(urls, folder, read_names, listener), Shutdown(0))


async def _serve(
    urls: list[str], folder: Path | None, read_names: Callable[[], Names], listener: socket.socket
) -> None:
    async def always_ready() -> None:
        """An unready sidecar would take its Triton out of service, and hide that it is down."""

    sources = [folder_source(MultiprocessFolder(folder))] if folder else []
    scraper = Scraper(lambda: sources)
    scraper.names = await asyncio.to_thread(read_names)
    async with contextlib.AsyncExitStack() as stack:
        for url in urls:
            read = await stack.enter_async_context(http_reader(url))
            address = urlsplit(url).netloc.rpartition("@")[2]
            source = Source("replica", read, address) if len(urls) > 1 else Source("triton", read)
            sources.append(source)
        app = create_health_app(scraper.scrape, always_ready)
        await stack.enter_async_context(HttpServer().serving(app, listener))
        announce(f"Serving {url_of(listener)}/metrics")
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            scraper.names = await asyncio.to_thread(read_names)


def _names(given: Names, repository: Path | None) -> Names:
    """Returns vLLM's name for each Triton model, from --model-name or else from its model.json."""
    found = {}
    with contextlib.suppress(OSError):
        for model in model_folders(repository) if repository else ():
            for version in versions_in(model) if model.name not in given else ():
                arguments = read_mapping(model / str(version) / "model.json")
                if name := arguments.get("served_model_name") or arguments.get("model"):
                    first = name[0] if isinstance(name, list) else name
                    found[f"{model.name}:{version}"] = str(first)
    return found | dict(given)
