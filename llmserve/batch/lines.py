"""Parses the lines of OpenAI's batch input, and defines the lines of its output.

A result's `id` is a digest of its request. So the output alone says which requests are done, and
whether they have been edited since.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

import msgspec

ID_PREFIX = "batch_req_"
# A line chooses among these, so it cannot take the key to another host or to an admin route.
ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/retrieve",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/classify",
)


_T = TypeVar("_T")


class Request(msgspec.Struct):
    id: str
    custom_id: str
    url: str
    body: bytes


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct):
    """As with OpenAI, an HTTP error is a `response`, and `error` is for a line that has none."""

    id: str
    custom_id: str | None
    response: Response | None
    error: Error | None

    @property
    def has_failed(self) -> bool:
        return not self.response or self.response.status_code >= 400


class _Named(msgspec.Struct):
    custom_id: str


class _Line(_Named, forbid_unknown_fields=True):
    method: Literal["POST"]
    url: str
    body: msgspec.Raw  # It is sent as it was written, with every digit of its numbers.


class _Body(msgspec.Struct):
    stream: bool | None = None


class _BadLine(Exception):
    def __init__(self, code: str, reason: str) -> None:
        self.code, self.reason = code, reason


def parse(lines: Iterable[str]) -> Iterator[Request | Result]:
    """Yields a request for each good line, and a finished result for each bad one."""
    first_lines: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        # Files that were joined with `cat` can have a byte order mark on any line.
        if not (text := line.removeprefix("\ufeff").strip()):
            continue
        custom_id = None
        try:
            name = _decode(text, _Named).custom_id
            if (first := first_lines.setdefault(name, number)) != number:
                # This result has no custom_id, or it would hide the first line's in a lookup.
                raise _BadLine("duplicate_custom_id", f"line {first} has the custom_id {name!r}")
            custom_id = name
            yield _request(_decode(text, _Line))
        except _BadLine as bad:
            error = Error(bad.code, f"Line {number} was not sent: {bad.reason}.")
            yield Result(_id_of(ascii((error.message, custom_id)).encode()), custom_id, None, error)


def compact(document: bytes | msgspec.Raw) -> bytes:
    """Returns JSON on one line with its values untouched, or raises a `ValueError`."""
    return msgspec.json.format(bytes(document).decode(), indent=-1).encode()


def _request(line: _Line) -> Request:
    if line.url not in ROUTES:
        raise _BadLine("invalid_url", f"'url' must be one of {', '.join(ROUTES)}")
    body = compact(line.body)
    if not body.startswith(b"{"):
        raise _BadLine("invalid_request", "'body' must be an object")
    if _decode(body.decode(), _Body).stream:
        raise _BadLine("invalid_request", "'stream' must be false in a batch")
    digest = _id_of(msgspec.json.encode([line.custom_id, line.url]) + body)
    return Request(digest, line.custom_id, line.url, body)


def _decode(text: str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=kind)
    except UnicodeError as error:
        raise _BadLine("invalid_json_line", "it is not UTF-8") from error
    except msgspec.ValidationError as error:
        raise _BadLine("invalid_request", str(error)) from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise _BadLine("invalid_json_line", str(error)) from error


def _id_of(content: bytes) -> str:
    return ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]
