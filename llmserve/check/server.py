"""Sends the checks' requests, one at a time, and turns each way of failing into a sentence."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import httpx

from llmserve.check.outcomes import Failed, NotApplicable
from llmserve.check.replies import Chunk, Error, decode, read_error, read_events

_Item = TypeVar("_Item")
_CONNECT_SECONDS = 10


class Unreachable(Failed):
    pass


class ErrorReply(Failed):
    def __init__(self, status: int, error: Error) -> None:
        super().__init__(f"The server answered {status}: {error.message}")
        self.status = status
        self.error = error


class Server:
    def __init__(self, http: httpx.Client, timeout: float) -> None:
        self._http = http
        self.timeout = timeout
        self.url = str(http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def get(self, path: str) -> bytes:
        with self._open(path, None) as (response, deadline):
            return self._read(response, deadline)

    def post(self, path: str, body: dict[str, Any], shape: type[_Item]) -> _Item:
        with self._open(path, body) as (response, deadline):
            return decode(self._read(response, deadline), shape)

    @contextlib.contextmanager
    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Iterator[Chunk]]:
        """Leaving this before the last chunk closes the connection, which is how clients cancel."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._open(path, body) as (response, deadline):
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                raise Failed("The reply to 'stream' is not an event stream.")
            # `iter_lines` would also split at U+2028 and its like, which a token may hold.
            yield read_events(_lines(self._until(deadline, response.iter_text())))

    @contextlib.contextmanager
    def _open(
        self, path: str, body: dict[str, Any] | None
    ) -> Iterator[tuple[httpx.Response, float]]:
        """Yields a successful response and its deadline. It waits out a rate limit if it can."""
        method, deadline = "POST" if body else "GET", time.monotonic() + self.timeout
        timeout = httpx.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_SECONDS))
        try:
            while True:
                with self._http.stream(method, path, json=body, timeout=timeout) as response:
                    if response.is_success:
                        yield response, deadline
                        return
                    error = read_error(self._read(response, deadline))
                pause = _retry_after(response)
                if response.status_code != 429 or time.monotonic() + pause > deadline:
                    break
                time.sleep(pause)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as failure:
            raise Unreachable(f"The server cannot be reached ({failure}).") from failure
        except httpx.TimeoutException as failure:
            raise self._too_slow() from failure
        except httpx.HTTPError as failure:
            raise Failed(f"The connection broke: {failure}") from failure
        refused = (error.param or "").partition(".")[0]
        if error.code == "unsupported_parameter" and refused in (body or ()):
            raise NotApplicable(error.message)
        raise ErrorReply(response.status_code, error)

    def _read(self, response: httpx.Response, deadline: float) -> bytes:
        return b"".join(self._until(deadline, response.iter_bytes()))

    def _until(self, deadline: float, pieces: Iterable[_Item]) -> Iterator[_Item]:
        """httpx times each read by itself, so a reply that never ends would never time out."""
        for piece in pieces:
            if time.monotonic() > deadline:
                raise self._too_slow()
            yield piece

    def _too_slow(self) -> Failed:
        return Failed(f"The reply took longer than --timeout, {self.timeout:g} s.")


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from lines


def _retry_after(response: httpx.Response) -> int:
    seconds = response.headers.get("retry-after", "")
    return max(1, int(seconds)) if seconds.isdecimal() else 1
