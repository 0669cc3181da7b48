"""Takes a request for a text model from its JSON body to the model, in any protocol."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from llmserve.api.encoding import Encoder
from llmserve.api.handler import RequestHandler
from llmserve.api.media import Media
from llmserve.api.parsing import ModelBody, parse
from llmserve.constraints.compiler import LimitExceeded
from llmserve.constraints.compiler_pool import SLOW, NotCached, from_cache, with_compiler
from llmserve.inference.job import Job
from llmserve.inference.retry import run_with_retries
from llmserve.protocol.errors import InvalidRequest
from llmserve.routing.text_model import TextModel

# Up to these sizes the work takes about a millisecond, and a thread would cost more than it saves.
_MAX_INLINE_PARSE_BYTES = 64 * 2**10
_MAX_INLINE_PREPARE_BYTES = 2 * 2**10

_Body = TypeVar("_Body", bound=ModelBody)


@dataclass(frozen=True)
class InferenceRoute(Generic[_Body]):
    """Describes a POST route whose JSON body names a text model."""

    path: str
    metric_label: str
    body_type: type[_Body]
    handle: Callable[[RequestHandler, _Body, TextModel], Awaitable[None]]
    """Sends the reply. If the model fails first, it is called again with another model."""

    async def answer(self, handler: RequestHandler, raw: bytes) -> None:
        registry, options = handler.state.registry, handler.state.body_options
        media = Media(options.allowed_media_domains)
        read = partial(
            parse,
            raw,
            self.body_type,
            ignore_unknown=options.ignore_unknown_fields,
            media=media,
            default_model=registry.only_model,
        )
        body = read() if len(raw) <= _MAX_INLINE_PARSE_BYTES else await asyncio.to_thread(read)

        async def attempt(model: TextModel) -> None:
            handler.headers["x-model-version"] = str(model.version)
            if media.unfetched and model.card.takes_images:
                room = options.max_body_bytes - len(raw)
                await media.fetch(room, lambda size: handler.slot.hold_body(len(raw) + size))
            await self.handle(handler, body, model)

        await run_with_retries(registry, body.model, attempt, handler.is_streaming, handler.meter)


class GenerationRequest(Protocol):
    @property
    def stream(self) -> bool: ...

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]: ...


async def generate(handler: RequestHandler, body: GenerationRequest, model: TextModel) -> None:
    """Handles any route that generates text. Slow preparation is kept off the event loop."""
    prepare = partial(body.prepare, model)
    try:
        if len(handler.record.body) <= _MAX_INLINE_PREPARE_BYTES:
            prepared = from_cache(prepare)
        else:
            prepared = await asyncio.to_thread(from_cache, prepare)
    except NotCached as miss:
        try:
            prepared = await with_compiler(prepare, is_large=miss.is_large)
        except LimitExceeded:
            limits = f"{SLOW.cpu_seconds:g} seconds, and in the memory that is allowed"
            message = f"The schemas or grammar did not compile within {limits}."
            raise InvalidRequest(message) from None
    await handler.run_job(*prepared, stream=body.stream)
