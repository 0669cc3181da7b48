"""Serves /metrics, the health probes and /docs, which are all that a replica or a proxy serves."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from llmserve import __version__
from llmserve.api.errors import ErrorBody, error_response
from llmserve.api.kserve import errors as kserve
from llmserve.api.openai import errors as openai
from llmserve.api.page import reference
from llmserve.protocol.errors import InvalidRequest, ServingError, Unavailable

LIVE_PATHS = ("/health/live", "/v2/health/live")
# Probes that were written for `vllm serve` ask for the last three.
PROBE_PATHS = (*LIVE_PATHS, "/health/ready", "/v2/health/ready", "/health", "/ping", "/version")
# These describe the API, and are the same whatever the models and keys are.
REFERENCE_PATHS = ("/docs", "/redoc", "/openapi.json")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def _health_error_body(path: str) -> ErrorBody:
    """Stands in for the table of protocols, which would make a proxy import the whole frontend."""
    return kserve.error_body if path.startswith(kserve.PREFIX) else openai.error_body


def create_health_app(
    scrape: Callable[[], Awaitable[str]],
    check_ready: Callable[[], Awaitable[None]],
    is_live: Callable[[], bool] = lambda: True,
    error_body_for: Callable[[str], ErrorBody] = _health_error_body,
) -> FastAPI:
    # FastAPI's own pages load their scripts from a CDN.
    app = FastAPI(
        title="llmserve", version=__version__, redirect_slashes=False, docs_url=None, redoc_url=None
    )
    for path in "/docs", "/redoc":
        app.add_route(path, lambda _: reference(), ["GET"], include_in_schema=False)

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
    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def ready() -> Response:
        await check_ready()
        return JSONResponse({"status": "ready"})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.exception_handler(ServingError)
    async def serving_error(request: Request, error: ServingError) -> Response:
        return error_response(error, error_body_for(request.scope["path"]))

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        invalid = InvalidRequest(f"{error.detail}: {request.method} {path[:200]}")
        response = error_response(invalid, error_body_for(path), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
