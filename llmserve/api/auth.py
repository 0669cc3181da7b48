"""Who may call what. Every path is guarded unless it is listed as public, unknown ones too."""

import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from llmserve.api.errors import error_response
from llmserve.api.page import page
from llmserve.protocol.errors import Forbidden, Unauthorized

Api = Literal["inference", "model-repository", "metrics", "health"]

LIVE, READY = ("/health/live", "/v2/health/live"), ("/health/ready", "/v2/health/ready")

_KSERVE = re.compile(r"/v2/models/[^/]+(?:/versions/[^/]+)?/(infer|stats)$")
_KEY = "llmserve.key"


@dataclass(frozen=True)
class AccessPolicy:
    keys: Sequence[str] = field(default=(), repr=False)
    admin_keys: Sequence[str] = field(default=(), repr=False)
    """These open everything else too."""
    keyless_admin: bool = False
    """Whether, with no admin key set, any client may manage models."""
    public_metrics: bool = False
    restricted: Mapping[Api, tuple[str, str]] = field(default_factory=dict, repr=False)
    """A header and its value, which an API needs as well as any key."""
    origins: Sequence[str] = ()
    """The web pages that may call the API."""

    def require_admin(self, request: Request) -> None:
        """A dependency of the routes that manage models."""
        if self.is_admin(request):
            return
        if self.admin_keys:
            raise Forbidden("Managing models needs the admin key.")
        if not self.keyless_admin:
            raise Forbidden("Managing models is off. Start the server with --admin-key.")
        raise Forbidden("Managing models from a browser needs an admin key.")

    def is_admin(self, request: Request) -> bool:
        if self.admin_keys:
            return key_of(request.scope) > len(self.keys)
        # Any web page can send a POST to localhost.
        return self.keyless_admin and "origin" not in request.headers


def key_of(scope: Scope) -> int:
    """Its place among the keys and then the admin keys, counting from 1. Without a key, 0."""
    return int(scope.get(_KEY, 0))


class AuthMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app = app
        self._needs_key = bool(access.keys)
        self._digests = [_digest(key.encode()) for key in (*access.keys, *access.admin_keys)]
        self._keyless = {*LIVE, *READY, *(["/metrics"] if access.public_metrics else [])}
        self._restricted = access.restricted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := self._refusal(scope)):
            # A browser cannot send a key for a page, so the refusal is one that asks for it.
            is_page = scope["path"] == "/" and b"text/html" in header(scope, b"accept")
            response = page(status=401) if is_page else error_response(scope, Unauthorized(refusal))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        path = scope["path"]
        scope[_KEY] = self._identify(scope)
        if self._needs_key and not scope[_KEY] and path not in self._keyless:
            return "Missing or incorrect API key. Send 'Authorization: Bearer KEY'."
        if (
            self._restricted
            and path not in LIVE
            and (needed := self._restricted.get(_api_of(path)))
        ):
            name, value = needed
            if not hmac.compare_digest(header(scope, name.lower().encode()), value.encode()):
                return f"This API is restricted: the header '{name}' is missing or incorrect."
        return None

    def _identify(self, scope: Scope) -> int:
        """Takes as long whichever key it is, however near, and whatever its length."""
        scheme, _, given = header(scope, b"authorization").partition(b" ")
        digest = _digest(given.strip()) if scheme.lower() == b"bearer" else b""
        matches = (hmac.compare_digest(digest, known) for known in self._digests)
        return max((place * is_it for place, is_it in enumerate(matches, 1)), default=0)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _api_of(path: str) -> Api:
    if kserve := _KSERVE.match(path):
        return "inference" if kserve[1] == "infer" else "metrics"
    if path in ("/metrics", "/v2/models/stats"):
        return "metrics"
    if path.startswith(("/v1/models", "/v2/models", "/admin")):
        return "model-repository"
    return "health" if path in READY else "inference"


def header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")
