"""The routes that take a body and name a model."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI
from starlette.routing import Route

from llmserve.api.beam_completions import search
from llmserve.api.chat import ChatBody
from llmserve.api.completions import CompletionBody
from llmserve.api.embeddings import EmbeddingBody
from llmserve.api.exchange import Door, Endpoint, Exchange
from llmserve.api.openapi import describe_bodies
from llmserve.api.responses.request import ResponsesBody
from llmserve.api.retrieve import RetrieveBody, retrieve
from llmserve.api.tokens import DetokenizeBody, TokenizeBody
from llmserve.api.wire import ModelBody, parse
from llmserve.generation.errors import GenerationFailed, InvalidRequest, RateLimited, Unavailable
from llmserve.serving.catalog import Catalog
from llmserve.serving.embedding import embed
from llmserve.serving.model import ServedModel

# Up to these sizes the work takes about a millisecond, and a thread would cost more than it saves.
_QUICK_TO_PARSE = 64 * 2**10
_QUICK_TO_PREPARE = 2 * 2**10
_COMPILE_SECONDS = 10
_MOST_RETRIES = 3
# Threads of their own, so that slow schemas hold up no request that has none.
_compilers = ThreadPoolExecutor(4, "compiler")

_Body = TypeVar("_Body", bound=ModelBody)


def add_inference_routes(app: FastAPI, door: Door) -> None:
    shapes: dict[str, type[ModelBody]] = {}

    def add(
        path: str,
        route: str,
        shape: type[_Body],
        handle: Callable[[Exchange, _Body, ServedModel], Awaitable[None]],
    ) -> None:
        async def answer(exchange: Exchange, raw: bytes) -> None:
            read = partial(parse, raw, shape, ignore_unknown=door.reading.ignore_unknown_fields)
            body = await asyncio.to_thread(read) if len(raw) > _QUICK_TO_PARSE else read()
            await _with_retries(exchange, door.catalog, body.model, partial(handle, exchange, body))

        # Plain ASGI, and ahead of the rest: FastAPI's own handling would add a tenth to a request.
        endpoint = Endpoint(door, route, answer)
        app.router.routes.insert(len(shapes), Route(path, endpoint, methods=["POST"]))
        shapes[path] = shape

    add("/v1/chat/completions", "chat", ChatBody, _generate)
    add("/v1/completions", "completions", CompletionBody, _complete)
    add("/v1/responses", "responses", ResponsesBody, _generate)
    add("/v1/embeddings", "embeddings", EmbeddingBody, _embed)
    add("/v1/retrieve", "retrieve", RetrieveBody, retrieve)
    add("/tokenize", "tokenize", TokenizeBody, _convert)
    add("/detokenize", "detokenize", DetokenizeBody, _convert)
    describe_bodies(app, shapes)


async def _with_retries(
    exchange: Exchange, catalog: Catalog, name: str, run: Callable[[ServedModel], Awaitable[None]]
) -> None:
    """Until its client is sent something, a request can move to another replica or version."""
    model = catalog.get(name)
    for retries in itertools.count():
        exchange.meter.identify(model.name)
        exchange.headers["x-model-version"] = str(model.version)
        try:
            await run(model)
            break
        except (Unavailable, GenerationFailed) as error:
            other = catalog.instead(name, model, error)
            if exchange.has_begun or not other or retries == _MOST_RETRIES:
                raise
            exchange.meter.retried()
            model = other


async def _generate(
    exchange: Exchange, body: ChatBody | CompletionBody | ResponsesBody, model: ServedModel
) -> None:
    if body.has_constraints:
        compiling = _compilers.submit(body.prepare, model)
        try:
            async with asyncio.timeout(_COMPILE_SECONDS):
                job, encoder = await asyncio.wrap_future(compiling)
        except TimeoutError as error:
            if compiling.cancel():  # It never started, so the fault is not this request's.
                raise RateLimited("The server is busy compiling other schemas.") from error
            message = f"The schemas or grammar did not compile within {_COMPILE_SECONDS} seconds."
            raise InvalidRequest(message) from error
    elif len(exchange.record.body) <= _QUICK_TO_PREPARE:
        job, encoder = body.prepare(model)
    else:
        job, encoder = await asyncio.to_thread(body.prepare, model)
    await exchange.generate(job, encoder, stream=body.stream)


async def _complete(exchange: Exchange, body: CompletionBody, model: ServedModel) -> None:
    await (search if body.beam_width else _generate)(exchange, body, model)


async def _embed(exchange: Exchange, body: EmbeddingBody, model: ServedModel) -> None:
    requests = await asyncio.to_thread(body.prepare, model)
    vectors = await embed(model, requests, body.dimensions, exchange.record.origin)
    tokens = sum(len(request.prompt) for request in requests)
    exchange.meter.used(tokens, 0)
    await exchange.reply(body.reply(vectors, tokens))


async def _convert(
    exchange: Exchange, body: TokenizeBody | DetokenizeBody, model: ServedModel
) -> None:
    reply: dict[str, Any] = await asyncio.to_thread(body.reply, model)
    await exchange.reply(reply)
