"""Metrics and health, which is all that a replica or a proxy has."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from llmserve import __version__
from llmserve.api.errors import error_response
from llmserve.protocol.errors import InvalidRequest, ServingError, Unavailable

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_health_app(
    scrape: Callable[[], Awaitable[str]],
    check_ready: Callable[[], Awaitable[None]],
    is_live: Callable[[], bool] = lambda: True,
) -> FastAPI:
    app = FastAPI(title="llmserve", version=__version__, redirect_slashes=False)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(), media_type=_PROMETHEUS_TEXT)

    @app.get("/health/live")
    @app.get("/v2/health/live")
    async def live() -> Response:
        if not is_live():
            raise Unavailable("Triton cannot be recovered.")
        return JSONResponse({"status": "live"})

    @app.get("/health/ready")
    @app.get("/v2/health/ready")
    async def ready() -> Response:
        await check_ready()
        return JSONResponse({"status": "ready"})

    @app.exception_handler(ServingError)
    async def serving_error(request: Request, error: ServingError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = error_response(request.scope, InvalidRequest(message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
