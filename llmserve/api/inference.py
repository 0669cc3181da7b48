"""Takes a request for a text model from its JSON body to the model, in any protocol."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from llmserve.api.encoding import Encoder
from llmserve.api.handler import RequestHandler
from llmserve.api.media import Media
from llmserve.api.parsing import ModelBody, off_loop_if_large, parse
from llmserve.constraints.compiler import LimitExceeded
from llmserve.constraints.compiler_pool import SLOW, NotCached, from_cache, with_compiler
from llmserve.inference.job import Job
from llmserve.inference.keyed_model import keyed
from llmserve.inference.retry import run_with_retries
from llmserve.protocol.errors import InvalidRequest
from llmserve.routing.text_model import TextModel

# Up to this size the work takes about a millisecond, and a thread would cost more than it saves.
_MAX_INLINE_PREPARE_BYTES = 2 * 2**10

_Body = TypeVar("_Body", bound=ModelBody)
_Prepared = TypeVar("_Prepared")


@dataclass(frozen=True)
class InferenceRoute(Generic[_Body]):
    """Describes a POST route whose JSON body names a text model."""

    path: str
    metric_label: str
    body_type: type[_Body]
    handle: Callable[[RequestHandler, _Body, TextModel], Awaitable[None]]
    """Sends the reply. If the model fails first, it is called again with another model."""

    async def answer(self, handler: RequestHandler, raw: bytes) -> None:
        registry, options = handler.state.registry_for(handler.scope), handler.state.body_options
        media = Media(options.allowed_media_domains)
        read = partial(
            parse,
            raw,
            self.body_type,
            ignore_unknown=options.ignore_unknown_fields,
            media=media,
            default_model=registry.only_model,
        )
        body = await off_loop_if_large(len(raw), read)

        def hold_images(size: int) -> None:
            handler.fetched_bytes = size
            handler.slot.hold_body(handler.input_bytes)

        async def attempt(model: TextModel) -> None:
            handler.headers["x-model-version"] = str(model.version)
            if media.unfetched and model.card.takes_images:
                await media.fetch(options.max_body_bytes - len(raw), hold_images)
            await self.handle(handler, body, keyed(model, handler.key, handler.slot.priority))

        await run_with_retries(registry, body.model, attempt, handler.is_streaming, handler.meter)


class GenerationRequest(Protocol):
    @property
    def stream(self) -> bool: ...

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]: ...


async def generate(handler: RequestHandler, body: GenerationRequest, model: TextModel) -> None:
    """Handles any route that generates text."""
    prepared = await run_prepare(partial(body.prepare, model), len(handler.record.body))
    await handler.run_job(*prepared, stream=body.stream)


async def run_prepare(prepare: Callable[[], _Prepared], input_bytes: int) -> _Prepared:
    """Calls `prepare`, off the event loop if its input is large or it has a schema to compile."""
    try:
        if input_bytes <= _MAX_INLINE_PREPARE_BYTES:
            return from_cache(prepare)
        return await asyncio.to_thread(from_cache, prepare)
    except NotCached as miss:
        try:
            return await with_compiler(prepare, is_large=miss.is_large)
        except LimitExceeded:
            limits = f"{SLOW.cpu_seconds:g} seconds, and in the memory that is allowed"
            message = f"The schemas or grammar did not compile within {limits}."
            raise InvalidRequest(message) from None
