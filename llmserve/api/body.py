"""Receives a request's body, and refuses one that would cost too much to parse."""

import io
import zlib
from collections.abc import Callable

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from llmserve.api.headers import header
from llmserve.protocol.errors import BodyTooLarge, InvalidRequest, Unsupported

MAX_DEPTH = 256
MAX_CONTAINERS = 250_000
MAX_VALUES = 2_000_000

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SCAN_BYTES = 2**20


async def read_body(
    scope: Scope, receive: Receive, limit: int, on_growth: Callable[[int], None] = lambda _: None
) -> bytes:
    declared = header(scope, b"content-length")
    body = io.BytesIO()  # Joining a list would copy a large body all at once, on the event loop.
    size, more = 0, True
    while max(size, int(declared) if declared.isdigit() else 0) <= limit:
        if not more:
            return body.getvalue()
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        size += body.write(message.get("body", b""))
        more = message.get("more_body", False)
        on_growth(size)
    raise BodyTooLarge(f"The request body is above the limit of {limit} bytes.")


def inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise Unsupported("content-encoding", "use gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # zlib detects gzip or deflate by itself.
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"The request body cannot be decompressed: {error}") from error
    if len(inflated) > limit:
        raise BodyTooLarge(f"Decompressed, the request body is above the limit of {limit} bytes.")
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequest("The request body is not one whole compressed stream.")
    return inflated


def check_structure(body: bytes) -> None:
    """Limits depth and values before parsing, which can turn a few bytes into a hundred."""
    if len(body) < MAX_VALUES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    quotes = depth = containers = commas = 0
    escape = b""
    for start in range(0, len(body), _SCAN_BYTES):
        piece = (escape + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"__")
        escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE), "S1")
        is_quote = marks == b'"'
        outside = marks[(quotes + is_quote.cumsum()) % 2 == 0]
        opens, closes = (np.isin(outside, pair) for pair in ([b"[", b"{"], [b"]", b"}"]))
        depths = depth + opens.cumsum() - closes.cumsum()
        quotes += int(is_quote.sum())
        containers += int(opens.sum())
        commas += int((outside == b",").sum())
        depth += int(opens.sum() - closes.sum())
        if depths.max(initial=0) > MAX_DEPTH:
            message = f"The request body is nested too deeply: the limit is {MAX_DEPTH}."
            raise InvalidRequest(message)
        if containers > MAX_CONTAINERS or commas >= MAX_VALUES:
            limits = f"{MAX_VALUES} values, and {MAX_CONTAINERS} arrays and objects"
            raise BodyTooLarge(f"The request body is above the limit of {limits}.")
