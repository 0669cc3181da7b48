"""Reads a request's images from data URLs, or fetches them from hosts that the operator allows."""

import asyncio
import base64
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from ssl import SSLContext

import httpx

from llmserve import __version__
from llmserve.protocol.errors import BodyTooLarge, InvalidRequest
from llmserve.protocol.tasks import MAX_IMAGES

MAX_IMAGE_BYTES = 20 * 2**20
FETCH_SECONDS = 10
_MAX_REDIRECTS = 5
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
# Without compression, the bytes that are counted are all that there are.
_HEADERS = {"accept-encoding": "identity", "user-agent": f"llmserve/{__version__}"}


class NotAllowed(ValueError):
    """The operator has not allowed this URL to be fetched."""


@dataclass
class ImageSource:
    data: bytes = b""
    """For a URL, this is empty until `Media.fetch` has run."""


class Media:
    """Collects one request's image URLs while its body is parsed, and then fetches them."""

    def __init__(self, allowed_hosts: Collection[str] = ()) -> None:
        self._allowed_hosts = allowed_hosts
        self.unfetched: dict[httpx.URL, ImageSource] = {}

    def add(self, given: str) -> ImageSource:
        """Raises `NotAllowed`, or another `ValueError` for a URL that is malformed."""
        if header := _DATA_URL.match(given):
            data = base64.b64decode("".join(given[header.end() :].split()), validate=True)
            if len(data) > MAX_IMAGE_BYTES:
                raise ValueError(f"the image is above the limit of {MAX_IMAGE_BYTES} bytes")
            return ImageSource(data)
        if not self._allowed_hosts:
            raise NotAllowed(
                "URLs are not fetched; send the image as a base64 data URL, or start the server"
                " with --allowed-media-domains"
            )
        try:
            source = self.unfetched.setdefault(self._checked(httpx.URL(given)), ImageSource())
        except httpx.InvalidURL as error:
            raise ValueError("expected a URL") from error
        if len(self.unfetched) > MAX_IMAGES:
            raise ValueError(f"a request may have at most {MAX_IMAGES} images")
        return source

    async def fetch(self, max_bytes: int, on_growth: Callable[[int], None]) -> None:
        """Fetches the images side by side, and calls `on_growth` with their total size so far."""
        total = 0

        def count(size: int) -> None:
            nonlocal total
            if (total := total + size) > max_bytes:
                raise BodyTooLarge("With its images, the request is above the server's size limit.")
            on_growth(total)

        tls = await asyncio.to_thread(_tls_context)
        # A client of its own keeps one request's cookies from reaching another's.
        async with httpx.AsyncClient(headers=_HEADERS, verify=tls, timeout=None) as client:
            try:
                async with asyncio.TaskGroup() as group:
                    for url, source in self.unfetched.items():
                        group.create_task(self._fetch_one(client, url, source, count))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        self.unfetched.clear()

    async def _fetch_one(
        self,
        client: httpx.AsyncClient,
        url: httpx.URL,
        source: ImageSource,
        count: Callable[[int], None],
    ) -> None:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                source.data = await self._download(client, url, count)
            return
        except TimeoutError:
            reason = f"it took more than {FETCH_SECONDS} seconds"
        except NotAllowed:
            reason = "it redirects to a host that this server does not allow"
        except (httpx.HTTPError, httpx.InvalidURL):
            reason = "its host cannot be reached, or gave no valid answer"
        except ValueError as error:
            reason = str(error)
        raise InvalidRequest(f"The image at {str(url)[:200]!r} could not be fetched: {reason}.")

    async def _download(
        self, client: httpx.AsyncClient, url: httpx.URL, count: Callable[[int], None]
    ) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request:
                    url = self._checked(response.next_request.url)
                    continue
                if not response.is_success:
                    raise ValueError(f"its host answered with status {response.status_code}")
                data = bytearray()
                async for chunk in response.aiter_raw():
                    data += chunk
                    if len(data) > MAX_IMAGE_BYTES:
                        raise ValueError(f"it is above the limit of {MAX_IMAGE_BYTES} bytes")
                    count(len(chunk))
                return bytes(data)
        raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")

    def _checked(self, url: httpx.URL) -> httpx.URL:
        """Checks the very object that is then requested, so no two parsers can disagree."""
        if (default_port := {"http": 80, "https": 443}.get(url.scheme)) is None:
            raise NotAllowed("an image's URL must start with data:, http:// or https://")
        if not 0 <= (port := url.port or default_port) <= 65535:
            raise ValueError("the URL's port is out of range")
        name = url.raw_host.decode()
        host = f"[{name}]" if ":" in name else name
        if host not in self._allowed_hosts and f"{host}:{port}" not in self._allowed_hosts:
            raise NotAllowed("its host is not among this server's --allowed-media-domains")
        return url


@cache
def _tls_context() -> SSLContext:
    """Loading the system's certificates takes long enough to stall the event loop."""
    return httpx.create_ssl_context()
