"""Serves every route under a path prefix too, for a reverse proxy that may or may not remove it."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """This must run first, so that keys and restrictions see the same path as the router."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith(f"{self._prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._prefix)}
        # Given a `root_path` on any other route, the router would remove the prefix a second time.
        if scope.get("path") == "/openapi.json":
            scope = {**scope, "root_path": self._prefix}
        await self._app(scope, receive, send)
