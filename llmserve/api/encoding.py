"""Defines how a route turns a generation's events into the bytes of its reply."""

import secrets
from typing import Any, Protocol

import msgspec

from llmserve.decoding.events import Event, Usage
from llmserve.protocol.errors import ServingError

encode_json = msgspec.json.Encoder().encode


class Encoder(Protocol):
    """Encodes one reply: with `full_reply` if it is not streamed, or else with the rest."""

    def full_reply(self, events: list[Event], usage: Usage) -> dict[str, Any]: ...

    def start(self, usage: Usage) -> bytes:
        """Is called once the first events are ready, when the prompt's usage is known."""

    def event(self, event: Event) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...

    def error(self, error: ServingError) -> bytes: ...


def sse(data: dict[str, Any]) -> bytes:
    return b"data: " + encode_json(data) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
