"""Serves the routes that get and delete a stored response, and list its input."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from llmserve.api.auth import key_of
from llmserve.api.encoding import encode_json
from llmserve.api.handler import AppState
from llmserve.api.openai.responses.storage import (
    Json,
    StoredResponses,
    Turn,
    readable_bytes,
)
from llmserve.api.parsing import RequestObject, off_loop_if_large, parse
from llmserve.inference.admission import AdmissionSlot
from llmserve.protocol.errors import InvalidRequest, NotStored, Unsupported

_PATH = "/v1/responses/{response_id}"
# Images always come with their URLs, and no reasoning is encrypted.
_ALWAYS_INCLUDED = {"message.input_image.image_url", "reasoning.encrypted_content"}
_PART_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": []},
    "input_image": {"detail": "auto"},
}


class _Page(RequestObject):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100, strict=False)] = 20
    order: Literal["asc", "desc"] = "desc"


def add_stored_response_routes(app: FastAPI, state: AppState) -> None:
    @app.get(_PATH)
    async def get_response(request: Request, response_id: str) -> Response:
        with _admitted(request, state) as stored:
            return await _reply(await stored.response(response_id), stored.loaded_bytes)

    @app.delete(_PATH)
    async def delete_response(request: Request, response_id: str) -> Response:
        with _admitted(request, state) as stored:
            await stored.delete(response_id)
            return await _reply({"id": response_id, "object": "response", "deleted": True})

    @app.get(f"{_PATH}/input_items")
    async def list_input_items(request: Request, response_id: str) -> Response:
        with _admitted(request, state) as stored:
            page = parse(encode_json(dict(request.query_params)), _Page, ignore_unknown=True)
            items = _input_items(await stored.turns(response_id))
            size = stored.loaded_bytes
            return await _reply(await off_loop_if_large(size, lambda: _list(items, page)), size)


@contextlib.contextmanager
def _admitted(request: Request, state: AppState) -> Iterator[StoredResponses]:
    """Counts the request against its key's limits, and what it loads against the server's."""
    query = request.query_params
    if query.get("stream", "false") != "false":
        raise Unsupported("stream", "a stored response cannot be streamed again")
    if {*query.getlist("include"), *query.getlist("include[]")} - _ALWAYS_INCLUDED:
        raise Unsupported("include", "this server does not implement it")
    if not state.store:
        raise NotStored("This server does not store responses.")
    slot = AdmissionSlot(state.admission, key_of(request.scope))
    try:
        slot.charge_key_limits()
        max_bytes = readable_bytes(state.body_options)
        yield StoredResponses(state.store, key_of(request.scope).digest, max_bytes, slot.hold_body)
    finally:
        slot.close(0)


async def _reply(body: Json, size: int = 0) -> Response:
    content = await off_loop_if_large(size, lambda: encode_json(body))
    return Response(content, media_type="application/json")


def _input_items(turns: Sequence[Turn]) -> Iterator[Json]:
    """Yields all that came before the last turn's output. Paging needs each id to be unique."""
    seen = {item["id"] for turn in turns for item in turn.output}
    for turn in turns:
        for index, item in enumerate(turn.input):
            given = item.get("id")
            is_usable = given and isinstance(given, str) and given not in seen
            seen.add(item_id := given if is_usable else turn.input_id(index))
            yield item | {"id": item_id}
        if turn is not turns[-1]:
            yield from turn.output


def _list(oldest_first: Iterator[Json], page: _Page) -> Json:
    items = list(oldest_first)[:: 1 if page.order == "asc" else -1]
    if page.after is not None:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise InvalidRequest("Invalid 'after': no input item has this id.", param="after")
        items = items[ids.index(page.after) + 1 :]
    data = list(map(_in_full, items[: page.limit]))
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(items) > page.limit,
    }


def _in_full(given: Json) -> Json:
    """Fills in what a request may leave out of an item, but OpenAI's replies always have."""
    item = {"type": "message", "status": "completed"} | _without_nulls(given)
    if item["type"] == "message":
        content, kind = item["content"], "output" if item["role"] == "assistant" else "input"
        parts = [{"type": f"{kind}_text", "text": content}] if isinstance(content, str) else content
        item["content"] = [_PART_DEFAULTS.get(p["type"], {}) | _without_nulls(p) for p in parts]
    return item


def _without_nulls(given: Json) -> Json:
    return {name: value for name, value in given.items() if value is not None}
