"""Defines the stored form of a response, and reads and writes it for one request.

Each value is a JSON object with a `version`. A response is written under three kinds of key:

    response:ID   holds the response, as its client got it.
    turn:ID       holds the request's own input, the output, and the ids of the turns before it.
    item:ID       holds one output item, for an `item_reference` to find.

A turn does not repeat the turns before it, so a conversation takes space in proportion to its
length. If one of them is gone, the conversation is refused, and is never read without it.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from llmserve.api.body import check_structure
from llmserve.api.encoding import encode_json
from llmserve.api.parsing import BodyOptions, off_loop_if_large
from llmserve.protocol.errors import BodyTooLarge, NotStored, ServingError, StoreUnavailable
from llmserve.state.base import Store, StoreError

Json = dict[str, Any]

VERSION = 1
# A turn names this many of those before it, so one read fetches them all.
_TURNS_PER_READ = 64
_MAX_ID_LENGTH = 100
_INPUT_ITEM_ID = re.compile(r"item_([0-9a-f]{24})_([0-9]{1,5})")


class Turn(NamedTuple):
    id: str
    input: list[Json]
    output: list[Json]

    def input_id(self, index: int) -> str:
        """Returns an id for an input item. It says where the item is, so it needs no key."""
        return f"item_{self.id.removeprefix('resp_')}_{index}"


class StoredResponses:
    """Reads and writes one owner's responses, and counts the bytes that one request loads."""

    def __init__(
        self, store: Store, owner: str, max_bytes: int, on_growth: Callable[[int], None]
    ) -> None:
        self._store, self._owner = store, owner
        self._max_bytes, self._on_growth = max_bytes, on_growth
        self.loaded_bytes = 0

    async def save(
        self, response: Json, given: list[Json], earlier: Sequence[Turn], size: int, limit: int
    ) -> None:
        """Raises `StoreError` if it is not stored, as when a value would be above `limit` bytes.

        The `size` is roughly that of the input.
        """
        before = [turn.id for turn in earlier[-_TURNS_PER_READ:]]
        output = response["output"]
        values = {
            f"response:{response['id']}": {"response": response},
            f"turn:{response['id']}": {"earlier": before, "input": given, "output": output},
            **{f"item:{item['id']}": {"item": item} for item in output},
        }
        encoded = await off_loop_if_large(size, lambda: _encode(values, limit))
        await self._store.put(self._owner, encoded)

    async def response(self, response_id: str) -> Json:
        [value] = await self._load("response", [response_id])
        if not value:
            raise NotStored(_missing("Response", response_id))
        response: Json = value["response"]
        return response

    async def delete(self, response_id: str) -> None:
        try:
            output = (await self.response(response_id))["output"]
        except NotStored:  # A store that is full may have evicted one key and kept the others.
            [turn] = await self._load("turn", [response_id])
            if not turn:
                raise
            output = turn["output"]
        items = [f"item:{item['id']}" for item in output]
        keys = [f"response:{response_id}", f"turn:{response_id}", *items]
        with _needing_the_store():
            await self._store.delete(self._owner, keys)

    async def turns(self, response_id: str) -> list[Turn]:
        """Returns the whole conversation up to this response, oldest first, or raises."""
        turns: list[Turn] = []
        ids = [response_id]
        while ids:
            values, read = await self._load("turn", ids), []
            for turn_id, value in zip(ids, values, strict=True):
                if not value and not turns:
                    raise NotStored(_missing("Response", response_id))
                if not value:
                    raise NotStored(
                        f"Response '{response_id}' continues '{turn_id}', which has been deleted"
                        " or has expired. Send the whole conversation again."
                    )
                read.append(Turn(turn_id, value["input"], value["output"]))
            turns[:0] = read
            ids = values[0]["earlier"]
        return turns

    async def items(self, ids: Sequence[str]) -> list[Json]:
        """Returns the output or input item that each id names, or raises `NotStored`."""
        places = {each: place for each in ids if (place := _INPUT_ITEM_ID.fullmatch(each))}
        outputs = [*dict.fromkeys(each for each in ids if each not in places)]
        turn_ids = [*dict.fromkeys(f"resp_{place[1]}" for place in places.values())]
        values = zip(outputs, await self._load("item", outputs), strict=True)
        found = {each: value["item"] for each, value in values if value}
        turns = dict(zip(turn_ids, await self._load("turn", turn_ids), strict=True))
        for each, place in places.items():
            with contextlib.suppress(LookupError):
                found[each] = turns[f"resp_{place[1]}"]["input"][int(place[2])]
        for each, uses in Counter(ids).items():
            if each not in found:
                raise NotStored(_missing("Item", each), param="input")
            if uses > 1:
                self.count((uses - 1) * len(encode_json(found[each])))
        return [found[each] for each in ids]

    def count(self, size: int) -> None:
        self.loaded_bytes += size
        if self.loaded_bytes > self._max_bytes:
            message = "With its stored items, the request is above the server's size limit."
            raise BodyTooLarge(message)
        self._on_growth(self.loaded_bytes)

    async def _load(self, kind: str, ids: Sequence[str]) -> list[Json]:
        """Returns each id's value, which is empty if there is none."""
        if not ids:
            return []
        keys = [f"{kind}:{each[:_MAX_ID_LENGTH]}" for each in ids]
        with _needing_the_store():
            self.count(size := await self._store.size(self._owner, keys))
            values = await self._store.get(self._owner, keys)
        return await off_loop_if_large(size, lambda: _decode(values))


def readable_bytes(options: BodyOptions) -> int:
    """Returns how much a read may load: an input that fitted the limit, and then its output."""
    return 2 * options.max_body_bytes


def _encode(values: dict[str, Json], limit: int) -> dict[str, bytes]:
    """Raises `StoreError` for a value that could be neither read nor deleted afterwards."""
    encoded = {key: encode_json({"version": VERSION} | value) for key, value in values.items()}
    for value in encoded.values():
        if len(value) > limit:
            raise StoreError("the response is too large to be read back")
        try:
            check_structure(value)
        except ServingError as error:
            raise StoreError("the response is too complex to be read back") from error
    return encoded


def _decode(values: list[bytes | None]) -> list[Json]:
    check_structure(b"".join(filter(None, values)))
    decoded: list[Json] = [msgspec.json.decode(value or b"{}") for value in values]
    if any(value and value["version"] != VERSION for value in decoded):
        raise StoreUnavailable("A newer release of llmserve stored this, so it cannot be read.")
    return decoded


def _missing(kind: str, given: str) -> str:
    return (
        f"{kind} with id '{given[:_MAX_ID_LENGTH]}' not found. It was not stored for this API key,"
        " or it has been deleted or has expired."
    )


@contextlib.contextmanager
def _needing_the_store() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise StoreUnavailable("The store of responses is not available.") from error
