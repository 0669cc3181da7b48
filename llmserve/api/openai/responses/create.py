"""Handles POST /v1/responses: loads the stored items that it names, generates, and stores."""

from functools import partial
from typing import Annotated

from pydantic import Field

from llmserve.api.encoding import encode_json
from llmserve.api.handler import RequestHandler
from llmserve.api.inference import generate, run_prepare
from llmserve.api.media import Media
from llmserve.api.openai.messages import MAX_MESSAGES
from llmserve.api.openai.responses.items import InputItem
from llmserve.api.openai.responses.request import ResponsesBody
from llmserve.api.openai.responses.storage import (
    Json,
    StoredResponses,
    Turn,
    readable_bytes,
)
from llmserve.api.parsing import RequestObject, decode_json, off_loop_if_large, parse
from llmserve.protocol.errors import (
    BodyTooLarge,
    InvalidRequest,
    NotStored,
    PreviousResponseNotFound,
    Unsupported,
)
from llmserve.routing.text_model import TextModel
from llmserve.state.base import Store, StoreError


class _Items(RequestObject):
    stored: Annotated[list[InputItem], Field(fail_fast=True)]


async def create_response(handler: RequestHandler, body: ResponsesBody, model: TextModel) -> None:
    if store := handler.state.store:
        await _Exchange(handler, store, body).answer(model)
        return
    reason = "this server does not store responses, so send whole items with 'store' set to false"
    if body.previous_response_id is not None:
        raise Unsupported("previous_response_id", reason)
    if body.references:
        raise Unsupported(f"input[{min(body.references)}]", reason)
    if body.store and not handler.state.body_options.ignore_unknown_fields:
        raise Unsupported("store", "this server does not store responses")
    await generate(handler, body.model_copy(update={"store": False}), model)


class _Exchange:
    """Answers one request on a server that has a store."""

    def __init__(self, handler: RequestHandler, store: Store, body: ResponsesBody) -> None:
        self._handler, self._body = handler, body
        self._options = handler.state.body_options
        self._stored = StoredResponses(
            store,
            handler.key.digest,
            self._options.max_body_bytes - handler.input_bytes,
            lambda size: handler.slot.hold_body(handler.input_bytes + size),
        )
        self._earlier: list[Turn] = []
        self._referenced: dict[int, Json] = {}
        """These stored items take the place of the references at these positions in the input."""

    @property
    def _size(self) -> int:
        return self._handler.input_bytes + self._stored.loaded_bytes

    async def answer(self, model: TextModel) -> None:
        body = self._body
        history: list[InputItem] = []
        if loaded := await self._load():
            items = await self._parse(loaded, model)
            split = len(items) - len(self._referenced)
            history = items[:split]
            body = body.with_items(dict(zip(self._referenced, items[split:], strict=True)))
        job, encoder = await run_prepare(partial(body.prepare, model, history), self._size)
        save = partial(self._save, encoder.response) if encoder.response["store"] else None
        await self._handler.run_job(job, encoder, stream=body.stream, before_end=save)

    async def _load(self) -> list[Json]:
        """Returns the items of the earlier turns, and then those that the input refers to."""
        if (previous := self._body.previous_response_id) is not None:
            try:
                self._earlier = await self._stored.turns(previous)
            except NotStored as error:
                param = "previous_response_id"
                raise PreviousResponseNotFound(error.message, param=param) from error
        if references := self._body.references:
            items = await self._stored.items([*references.values()])
            self._referenced = dict(zip(references, items, strict=True))
        history = [item for turn in self._earlier for item in (*turn.input, *turn.output)]
        if history and len(history) + len(self._body.items) > MAX_MESSAGES:
            message = f"With its stored items, the request has more than {MAX_MESSAGES} items."
            raise BodyTooLarge(message, param="previous_response_id")
        return [*history, *self._referenced.values()]

    async def _parse(self, loaded: list[Json], model: TextModel) -> list[InputItem]:
        """Holds stored items to the rules for a request's own, which may have changed since."""
        options = self._options
        media = Media(options.allowed_media_domains)

        def read() -> _Items:
            raw = encode_json({"stored": loaded})
            return parse(raw, _Items, ignore_unknown=options.ignore_unknown_fields, media=media)

        try:
            items = await off_loop_if_large(self._stored.loaded_bytes, read)
        except InvalidRequest as error:
            error.message = f"A stored item cannot be used. {error.message}"
            error.param = "previous_response_id" if self._earlier else "input"
            raise
        if media.unfetched and model.card.takes_images:
            before = self._size
            await media.fetch(
                options.max_body_bytes - before,
                lambda total: self._stored.count(before + total - self._size),
            )
        return items.stored

    async def _save(self, response: Json, ending: bytes) -> bytes:
        """Stores the response, and returns the reply's last bytes, corrected if that failed."""
        given = await off_loop_if_large(len(self._handler.record.body), self._input_as_json)
        limit = readable_bytes(self._options)
        try:
            await self._stored.save(response, given, self._earlier, self._size, limit)
        except StoreError:
            self._handler.meter.stored("failed")
            # It is the response's first field, so no text of a client's comes before it.
            return ending.replace(b'"store":true', b'"store":false', 1)
        self._handler.meter.stored("stored")
        return ending

    def _input_as_json(self) -> list[Json]:
        if isinstance(self._body.input, str):
            return [{"role": "user", "content": self._body.input}]
        given = decode_json(self._handler.record.body)["input"]
        return [self._referenced.get(index, item) for index, item in enumerate(given)]
