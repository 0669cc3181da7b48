"""Opens pages in headless Chromium. Set SCREENSHOTS to a folder to keep a picture of each test."""

import asyncio
import contextlib
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from llmserve.runtime.listener import HttpServer

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, request, serve):  # Asking for `serve` makes the page close before its server.
    """Fails a test whose page throws, breaks its policy, makes an image or calls another host."""
    with browser.new_context() as context:
        page, problems, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda sent: urls.append(sent.url))
        yield page
        if folder := os.environ.get("SCREENSHOTS"):
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        assert (problems, page.locator("img").count()) == ([], 0)
        assert len({url.split("/")[2] for url in urls}) == 1


class Site:
    """Serves an in-process application on a loopback port, from a thread."""

    def __init__(self, app):
        self._app, self._port = app, 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port, self._stopped = listener.getsockname()[1], asyncio.Event()
        self._loop = asyncio.new_event_loop()

        async def run():
            async with HttpServer().serving(self._app, listener):
                await self._stopped.wait()

        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[run()])
        self._thread.start()

    def stop(self):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
        self._loop.close()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Blocks the event loop, so that connections are accepted and never answered."""
        thawed = threading.Event()
        self._loop.call_soon_threadsafe(thawed.wait)
        try:
            yield
        finally:
            thawed.set()


@pytest.fixture
def serve():
    sites = []

    def start(api):
        api.metrics.model_states = api.registry.states
        sites.append(Site(api.app))
        return sites[-1]

    yield start
    for site in sites:
        site.stop()
