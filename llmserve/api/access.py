"""API keys. Every path needs one unless it is listed as public, routes that don't exist too."""

import hmac
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from llmserve.api.errors import error_response
from llmserve.generation.errors import Unauthorized


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Collection[str], public: Collection[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._public or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            error = Unauthorized("Missing or incorrect API key. Send 'Authorization: Bearer KEY'.")
            await error_response(error)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, given = header.partition(b" ")
        return scheme.lower() == b"bearer" and any(
            hmac.compare_digest(given.strip(), key) for key in self._keys
        )
