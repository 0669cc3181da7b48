"""The application."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from llmserve import __version__
from llmserve.api.access import Access, Guard
from llmserve.api.errors import error_response
from llmserve.api.inference import add_inference_routes
from llmserve.api.models import add_model_routes
from llmserve.api.wire import Reading
from llmserve.generation.errors import InvalidRequest, ServingError, Unavailable
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.serving.catalog import Catalog
from llmserve.serving.control import ModelControl

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    catalog: Catalog,
    metrics: FrontendMetrics,
    scrape: Callable[[], Awaitable[str]],
    access: Access | None = None,
    reading: Reading | None = None,
    control: ModelControl | None = None,
) -> FastAPI:
    async def check_ready() -> None:
        catalog.require_loaded()
        if not await catalog.is_ready():
            raise Unavailable("No model can serve.")

    app = create_operator_app(scrape, check_ready)
    add_inference_routes(app, catalog, metrics, reading or Reading())
    add_model_routes(app, catalog, control)
    if access and (access.keys or access.restricted):
        app.add_middleware(Guard, access=access)
    return app


def create_operator_app(
    scrape: Callable[[], Awaitable[str]], check_ready: Callable[[], Awaitable[None]]
) -> FastAPI:
    """Metrics and health, which is all that a replica has."""
    app = FastAPI(title="llmserve", version=__version__, redirect_slashes=False)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(), media_type=_PROMETHEUS_TEXT)

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"status": "live"})

    @app.get("/health/ready")
    async def ready() -> Response:
        await check_ready()
        return JSONResponse({"status": "ready"})

    @app.exception_handler(ServingError)
    async def serving_error(_: Request, error: ServingError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = error_response(InvalidRequest(message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app
