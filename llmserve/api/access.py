"""Who may call what. Every path is guarded unless it is listed as public, unknown ones too."""

import hmac
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import ASGIApp, Receive, Scope, Send

from llmserve.api.errors import error_response
from llmserve.generation.errors import Unauthorized

Api = Literal["inference", "model-repository", "metrics", "health"]

_LIVE, _READY = "/health/live", "/health/ready"


@dataclass(frozen=True)
class Access:
    keys: Collection[str] = field(default=(), repr=False)
    public_metrics: bool = False
    restricted: Mapping[Api, tuple[str, str]] = field(default_factory=dict, repr=False)
    """A header and its value, which an API needs as well as any key."""


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._keys = [key.encode() for key in access.keys]
        self._keyless = {_LIVE, _READY, *(["/metrics"] if access.public_metrics else [])}
        self._restricted = access.restricted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := self._refusal(scope)):
            await error_response(Unauthorized(refusal))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        path = scope["path"]
        if self._keys and path not in self._keyless and not self._has_key(scope):
            return "Missing or incorrect API key. Send 'Authorization: Bearer KEY'."
        if self._restricted and path != _LIVE and (needed := self._restricted.get(_api_of(path))):
            name, value = needed
            if not hmac.compare_digest(_header(scope, name.lower().encode()), value.encode()):
                return f"This API is restricted: the header '{name}' is missing or incorrect."
        return None

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = _header(scope, b"authorization").partition(b" ")
        return scheme.lower() == b"bearer" and any(
            hmac.compare_digest(given.strip(), key) for key in self._keys
        )


def _api_of(path: str) -> Api:
    if path.startswith("/v1/models"):
        return "model-repository"
    return "metrics" if path == "/metrics" else "health" if path == _READY else "inference"


def _header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")
