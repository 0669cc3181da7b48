"""`llmserve serve`: starting everything, and stopping it in the reverse order."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

import uvloop
from starlette.types import ASGIApp

from llmserve.api.app import create_app
from llmserve.cli.listener import HttpServer, is_loopback, listen, url_of
from llmserve.cli.packaging import prepare_repository
from llmserve.cli.settings import Settings
from llmserve.cli.welcome import welcome
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.metrics.sources import Scraper
from llmserve.serving.catalog import Catalog
from llmserve.serving.loading import load_models
from llmserve.serving.model import Prompting
from llmserve.triton.installation import Installation, find_or_install
from llmserve.triton.process import TritonProcess, scratch_dir
from llmserve.worker.staging import stage_backend

log = logging.getLogger("llmserve")

_DRAIN_SECONDS = 3


def run_server(settings: Settings) -> None:
    # Until the event loop takes over, SIGTERM unwinds as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        listen(settings.host, settings.port) as listener,
        scratch_dir() as scratch,
    ):
        if not settings.api_key and not is_loopback(listener):
            log.warning(
                "WARNING: anyone who can reach %s can use it. Set --api-key.", settings.host
            )
        repository = prepare_repository(settings, scratch)
        serving = _serve(settings, listener, find_or_install(), scratch, repository)
        uvloop.run(_until_signalled(serving))


async def _serve(
    settings: Settings,
    listener: socket.socket,
    installation: Installation,
    scratch: Path,
    repository: Path,
) -> None:
    verbose = settings.log_level == "debug"
    triton = TritonProcess(installation, scratch)
    engines_dir = scratch / "engines"
    engines_dir.mkdir()
    stage_backend(triton.backends_dir, engines_dir, installation.environment, settings.log_level)

    catalog = Catalog()
    metrics = FrontendMetrics()
    scraper = Scraper(metrics, triton.metrics_socket, engines_dir)
    app = create_app(
        catalog,
        metrics,
        scraper.scrape,
        api_keys=settings.api_key,
        public_metrics=settings.public_metrics,
        ignore_unknown_fields=settings.ignore_unknown_fields,
    )
    log.info("Starting Triton")
    async with (
        contextlib.aclosing(scraper),
        triton.run(repository, verbose=verbose) as client,
        _answering(app, listener, catalog, verbose),
    ):
        prompting = Prompting(settings.tool_call_parser, settings.schema_in_prompt)
        await load_models(client, repository, catalog, prompting)
        print(welcome(url_of(listener), catalog, keyed=bool(settings.api_key)), flush=True)
        raise await triton.death()


@contextlib.asynccontextmanager
async def _answering(
    app: ASGIApp, listener: socket.socket, catalog: Catalog, verbose: bool
) -> AsyncIterator[None]:
    server = HttpServer(app, shutdown_seconds=_DRAIN_SECONDS + 1, verbose=verbose)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=_DRAIN_SECONDS)
        catalog.close()  # Replies that are still running end in an error, not in silence.
        await serving


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)

    def stop() -> None:
        if not task.cancelling():  # A second Ctrl-C must not interrupt the cleaning up.
            log.info("Stopping")
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task
