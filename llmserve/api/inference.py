"""The routes that take a body and name a model."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI
from starlette.routing import Route

from llmserve.api.handler import AppState, Endpoint, RequestHandler
from llmserve.api.openai.beam_completions import search
from llmserve.api.openai.chat import ChatBody
from llmserve.api.openai.completions import CompletionBody
from llmserve.api.openai.embeddings import EmbeddingBody
from llmserve.api.openai.responses.request import ResponsesBody
from llmserve.api.openai.retrieve import RetrieveBody, retrieve
from llmserve.api.openai.tokenize import DetokenizeBody, TokenizeBody
from llmserve.api.openapi import describe_bodies
from llmserve.api.parsing import ModelBody, parse
from llmserve.inference.embedding import embed
from llmserve.inference.retry import run_with_retries
from llmserve.protocol.errors import InvalidRequest, RateLimited
from llmserve.routing.text_model import TextModel

# Up to these sizes the work takes about a millisecond, and a thread would cost more than it saves.
_QUICK_TO_PARSE = 64 * 2**10
_QUICK_TO_PREPARE = 2 * 2**10
_COMPILE_SECONDS = 10
# Threads of their own, so that slow schemas hold up no request that has none.
_compilers = ThreadPoolExecutor(4, "compiler")

_Body = TypeVar("_Body", bound=ModelBody)


def add_inference_routes(app: FastAPI, state: AppState) -> None:
    shapes: dict[str, type[ModelBody]] = {}

    def add(
        path: str,
        route: str,
        shape: type[_Body],
        handle: Callable[[RequestHandler, _Body, TextModel], Awaitable[None]],
    ) -> None:
        async def answer(handler: RequestHandler, raw: bytes) -> None:
            read = partial(
                parse, raw, shape, ignore_unknown=state.body_options.ignore_unknown_fields
            )
            body = await asyncio.to_thread(read) if len(raw) > _QUICK_TO_PARSE else read()

            async def attempt(model: TextModel) -> None:
                handler.headers["x-model-version"] = str(model.version)
                await handle(handler, body, model)

            await run_with_retries(
                state.registry, body.model, attempt, lambda: handler.has_begun, handler.meter
            )

        # Plain ASGI, and ahead of the rest: FastAPI's own handling would add a tenth to a request.
        endpoint = Endpoint(state, route, answer)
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


async def _generate(
    handler: RequestHandler, body: ChatBody | CompletionBody | ResponsesBody, model: TextModel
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
    elif len(handler.record.body) <= _QUICK_TO_PREPARE:
        job, encoder = body.prepare(model)
    else:
        job, encoder = await asyncio.to_thread(body.prepare, model)
    await handler.generate(job, encoder, stream=body.stream)


async def _complete(handler: RequestHandler, body: CompletionBody, model: TextModel) -> None:
    await (search if body.beam_width else _generate)(handler, body, model)


async def _embed(handler: RequestHandler, body: EmbeddingBody, model: TextModel) -> None:
    tasks = await asyncio.to_thread(body.prepare, model)
    vectors = await embed(model, tasks, body.dimensions, handler.record.origin)
    tokens = sum(len(task.prompt) for task in tasks)
    handler.meter.used(tokens, 0)
    await handler.reply(body.reply(vectors, tokens))


async def _convert(
    handler: RequestHandler, body: TokenizeBody | DetokenizeBody, model: TextModel
) -> None:
    reply: dict[str, Any] = await asyncio.to_thread(body.reply, model)
    await handler.reply(reply)
