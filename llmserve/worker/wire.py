"""Defines the messages between the relay and its engine, using only the standard library.

A message is a kind, the handle of the Triton request that it concerns, and a payload. The relay
understands no payload but the stock tensors, which it carries as JSON.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

REQUEST_TENSOR = "llmserve_request"
RESPONSE_TENSOR = "llmserve_response"
# Changing this parameter makes Triton replace a model's stubs.
RESTARTS_PARAMETER = "llmserve_restarts"

MODEL_CHANGED = "The model has just been replaced. Send the request again."

_HEADER = struct.Struct("<BQI")


class Launch(NamedTuple):
    """The engine's process gets this as its one argument, in JSON."""

    socket: int
    model: str
    version: str
    instance: str
    position: int
    gpu: int | None
    is_only_instance: bool
    repository: str
    parameters: dict[str, str]
    sockets_dir: str
    log_level: str
    stall_seconds: float
    whole_repository: str | None = None
    """`repository` is the model's folder, in a view of this that may hide the other files."""


class Kind(IntEnum):
    # The relay sends these.
    CALL = 1
    STOCK_CALL = 2
    CANCELLED = 3

    # The engine sends one of these at start-up.
    LOADED = 10
    NOT_LOADED = 11

    # The engine sends these. Every call gets exactly one of the last four.
    ALIVE = 19  # This concerns no call.
    POLL = 20  # The relay answers CANCELLED if Triton's client has gone.
    REPLY = 21
    STOCK_REPLY = 22
    LAST_REPLY = 23
    LAST_STOCK_REPLY = 24
    CLOSE = 25
    ERROR = 26


Message = tuple[Kind, int, bytes]


def pack(kind: Kind, handle: int = 0, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, handle, len(payload)) + payload


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages, start = [], 0
        while len(buffer) - start >= _HEADER.size:
            kind, handle, size = _HEADER.unpack_from(buffer, start)
            end = start + _HEADER.size + size
            if end > len(buffer):
                break
            messages.append((Kind(kind), handle, bytes(buffer[end - size : end])))
            start = end
        del buffer[:start]
        return messages
