"""Decides who may call what. Every path needs a key unless it is public, even an unknown one."""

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
from llmserve.inference.keys import ApiKey, Keyring
from llmserve.protocol.errors import Forbidden, Unauthorized

ApiGroup = Literal["inference", "model-repository", "metrics", "health"]

_KEY = "llmserve.key"
_NO_KEY = ApiKey()


@dataclass(frozen=True)
class AccessPolicy:
    keyring: Keyring = field(default_factory=Keyring)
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
        if self.keyring.has_admin_keys or key_of(request.scope).models is not None:
            raise Forbidden("Managing models needs the admin key.")
        if not self.keyless_admin:
            raise Forbidden("Managing models is disabled. Start the server with --admin-key.")
        raise Forbidden("Managing models from a browser needs an admin key.")

    def is_admin(self, request: Request) -> bool:
        key = key_of(request.scope)
        if self.keyring.has_admin_keys or key.models is not None:
            return key.is_admin
        # Browsers are refused, because any web page can send a POST to localhost.
        return self.keyless_admin and "origin" not in request.headers


def key_of(scope: Scope) -> ApiKey:
    """Returns the key as it was when the request arrived."""
    key: ApiKey = scope.get(_KEY, _NO_KEY)
    return key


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
        scope[_KEY] = key = self._find_key(scope)
        if self._access.keyring.has_api_keys and not key.digest and path not in self._public:
            raise Unauthorized("Missing or incorrect API key. Send 'Authorization: Bearer KEY'.")
        if restricted and path not in LIVE_PATHS and (group := self._api_group(path)) in restricted:
            name, value = restricted[group]
            if not hmac.compare_digest(header(scope, name.lower().encode()), value.encode()):
                message = f"This API is restricted: the header '{name}' is missing or incorrect."
                raise Unauthorized(message)

    def _find_key(self, scope: Scope) -> ApiKey:
        """Anthropic's clients send `x-api-key`, and some send another server's token beside it."""
        scheme, _, token = header(scope, b"authorization").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        keyring = self._access.keyring
        return (
            keyring.find(bearer) or keyring.find(header(scope, b"x-api-key")) or keyring.anonymous
        )
