"""Serves an in-process application to a real client, on llmserve's own HTTP server."""

from contextlib import asynccontextmanager

from llmserve.runtime.listener import HttpServer, listen, url_of


@asynccontextmanager
async def listening(app):
    """Yields the application's URL on loopback."""
    with listen("127.0.0.1", 0) as listener:
        async with HttpServer().serving(app, listener):
            yield url_of(listener)
