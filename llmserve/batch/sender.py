"""Sends one request until it has a result, and tells a line's failure from the server's."""

import asyncio
import contextlib
import email.utils
import random
import time
from collections.abc import Callable

import httpx
import msgspec

from llmserve.backoff import Backoff
from llmserve.batch.lines import Error, Request, Response, Result, compact
from llmserve.errors import UsageError

PRIORITY = 1000
"""A higher number is served later."""

_HEADERS = {"content-type": "application/json", "x-priority": str(PRIORITY)}
_RETRIED = {408, 429, 502, 503, 504}
_PROBE_SECONDS = 10


class Stopped(UsageError):
    """The server can take no line, so the rest are left for the next run."""


class Sender:
    def __init__(
        self, http: httpx.AsyncClient, retry_seconds: float, warn: Callable[[str], None]
    ) -> None:
        self._http, self._retry_seconds, self._warn = http, retry_seconds, warn
        self._url = str(http.base_url).rstrip("/")
        self._has_answered = False
        self._last_result_at = 0.0
        self._warned: set[str] = set()

    async def send(self, request: Request) -> Result:
        """Returns the request's result, or raises `Stopped`."""
        backoff, failing_since = Backoff(), None
        while True:
            reply, problem = await self._attempt(request)
            if reply and reply.status_code not in _RETRIED:
                break
            now = time.monotonic()
            failing_since = failing_since or now
            is_limited = reply is not None and reply.status_code == 429
            if is_limited:  # While other lines get through, this one only waits for its turn.
                failing_since = max(failing_since, self._last_result_at)
            left, asked = failing_since + self._retry_seconds - now, _retry_after(reply)
            if asked >= left:
                if is_limited or asked or await self._status_of("/health/ready") != 200:
                    raise Stopped(
                        f"{self._url} {problem}, and a longer wait would exceed --retry-seconds"
                    )
                break  # The server is well, so this line must not hold up every later run.
            if problem not in self._warned:
                self._warned.add(problem)
                self._warn(f"{self._url} {problem}, so requests are being retried.")
            pause = backoff.after_failure() * random.uniform(0.5, 1)
            await asyncio.sleep(min(asked + pause, left))
        self._last_result_at = time.monotonic()
        if reply is None:
            error = Error("connection_error", f"The server {problem}.")
            return Result(request.id, request.custom_id, None, error)
        return Result(request.id, request.custom_id, await self._response(reply), None)

    async def _attempt(self, request: Request) -> tuple[httpx.Response | None, str]:
        """Returns the reply if there is one, and words for what the server did."""
        try:
            reply = await self._http.post(request.url, content=request.body, headers=_HEADERS)
        except httpx.RequestError as error:
            reason = str(error) or type(error).__name__
            is_unreachable = isinstance(error, httpx.ConnectError | httpx.UnsupportedProtocol)
            if is_unreachable and not self._has_answered:
                raise Stopped(f"cannot reach {self._url} ({reason}): check --url") from error
            return None, f"did not answer ({reason})"
        self._has_answered = True
        return reply, f"answered {reply.status_code}"

    async def _response(self, reply: httpx.Response) -> Response:
        status = reply.status_code
        # A 403 or a 404 may be about this line's model, unless the list of models gets it too.
        is_general = status in (403, 404) and await self._status_of("/v1/models") == status
        if status == 401 or (status == 403 and is_general):
            raise Stopped(f"{self._url} refused the API key: check --api-key or LLMSERVE_API_KEY")
        not_the_api = Stopped(
            f"{self._url} answered {status}, and not as the API does: check --url"
        )
        if 300 <= status < 400 or is_general:
            raise not_the_api
        try:
            body = compact(reply.content)
        except (ValueError, RecursionError) as error:
            if status != 413 and status < 500:  # A proxy may refuse one line with a page of HTML.
                raise not_the_api from error
            body = msgspec.json.encode({"error": {"message": reply.text[:1000]}})
        return Response(status, reply.headers.get("x-request-id", ""), msgspec.Raw(body))

    async def _status_of(self, path: str) -> int | None:
        with contextlib.suppress(httpx.RequestError):
            return (await self._http.get(path, timeout=_PROBE_SECONDS)).status_code
        return None


def _retry_after(reply: httpx.Response | None) -> float:
    """Returns the wait that a reply asks for, which it may give in seconds or as a date."""
    given = reply.headers.get("retry-after", "") if reply else ""
    with contextlib.suppress(ValueError):
        return max(0, float(given))
    with contextlib.suppress(ValueError):
        return max(0, email.utils.parsedate_to_datetime(given).timestamp() - time.time())
    return 0
