"""Decides who may call what. Every path needs a key unless it is public, even an unknown one."""

import hashlib
import hmac
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from llmserve.api.errors import ErrorBody, error_response
from llmserve.api.headers import header
from llmserve.api.health import LIVE_PATHS, PROBE_PATHS, REFERENCE_PATHS
from llmserve.api.page import page
from llmserve.protocol.errors import Forbidden, Unauthorized

ApiGroup = Literal["inference", "model-repository", "metrics", "health"]

_KEY_NUMBER = "llmserve.key"
_KEY_DIGEST = "llmserve.key_digest"


@dataclass(frozen=True)
class AccessPolicy:
    keys: Sequence[str] = field(default=(), repr=False)
    admin_keys: Sequence[str] = field(default=(), repr=False)
    """An admin key is also accepted wherever an API key is."""
    keyless_admin: bool = False
    """If this is true and no admin key is set, any client but a browser may manage models."""
    public_metrics: bool = False
    restricted: Mapping[ApiGroup, tuple[str, str]] = field(default_factory=dict, repr=False)
    """Maps a group of routes to the header and value that it requires besides a key."""
    origins: Sequence[str] = ()
    """CORS allows these origins."""

    def require_admin(self, request: Request) -> None:
        if self.is_admin(request):
            return
        if self.admin_keys:
            raise Forbidden("Managing models needs the admin key.")
        if not self.keyless_admin:
            raise Forbidden("Managing models is disabled. Start the server with --admin-key.")
        raise Forbidden("Managing models from a browser needs an admin key.")

    def is_admin(self, request: Request) -> bool:
        if self.admin_keys:
            return key_number(request.scope) > len(self.keys)
        # Browsers are refused, because any web page can send a POST to localhost.
        return self.keyless_admin and "origin" not in request.headers


def key_number(scope: Scope) -> int:
    """Returns the position of the request's key in `keys + admin_keys`, from 1, or 0 for none."""
    return int(scope.get(_KEY_NUMBER, 0))


def key_digest(scope: Scope) -> str:
    """Returns a name for the request's key that every frontend agrees on, or "" for no key."""
    return str(scope.get(_KEY_DIGEST, ""))


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        access: AccessPolicy,
        api_group: Callable[[str], ApiGroup],
        error_body_for: Callable[[str], ErrorBody],
    ) -> None:
        self._app, self._access = app, access
        self._api_group, self._error_body_for = api_group, error_body_for
        self._digests = [_digest(key.encode()) for key in (*access.keys, *access.admin_keys)]
        self._public = {*PROBE_PATHS, *(["/metrics"] if access.public_metrics else [])}
        self._public.update(REFERENCE_PATHS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan":
                self._authenticate(scope)
        except Unauthorized as error:
            response = error_response(error, self._error_body_for(scope["path"]))
            # A browser cannot send a key when it opens a page, so it gets the page, which asks.
            is_page = scope["path"] == "/" and b"text/html" in header(scope, b"accept")
            await (page(status=401) if is_page else response)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _authenticate(self, scope: Scope) -> None:
        path, restricted = scope["path"], self._access.restricted
        scope[_KEY_NUMBER] = number = self._find_key(scope)
        scope[_KEY_DIGEST] = self._digests[number - 1][:16].hex() if number else ""
        if self._access.keys and not scope[_KEY_NUMBER] and path not in self._public:
            raise Unauthorized("Missing or incorrect API key. Send 'Authorization: Bearer KEY'.")
        if restricted and path not in LIVE_PATHS and (group := self._api_group(path)) in restricted:
            name, value = restricted[group]
            if not hmac.compare_digest(header(scope, name.lower().encode()), value.encode()):
                message = f"This API is restricted: the header '{name}' is missing or incorrect."
                raise Unauthorized(message)

    def _find_key(self, scope: Scope) -> int:
        """Anthropic's clients send `x-api-key`, and some send another server's token beside it."""
        scheme, _, token = header(scope, b"authorization").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        return self._number_of(bearer) or self._number_of(header(scope, b"x-api-key"))

    def _number_of(self, key: bytes) -> int:
        """Compares digests with every key, so that the time taken reveals nothing about them."""
        digest = _digest(key) if key else b""
        matches = (hmac.compare_digest(digest, known) for known in self._digests)
        return max((number * is_match for number, is_match in enumerate(matches, 1)), default=0)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
