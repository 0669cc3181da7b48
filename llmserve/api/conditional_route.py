"""Lets some requests for a path have an endpoint of their own."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope


class ConditionalRoute(Route):
    """Matches a GET only if it meets the condition. Any other goes on to the next route."""

    def __init__(
        self,
        path: str,
        endpoint: Callable[[Request], Awaitable[Response]],
        condition: Callable[[Scope], bool],
    ) -> None:
        super().__init__(path, endpoint, include_in_schema=False)
        self._condition = condition

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if self._condition(scope) else (Match.NONE, {})
