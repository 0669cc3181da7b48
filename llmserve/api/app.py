"""The application, and its routes that run no model."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from llmserve.api.access import RequireKey
from llmserve.api.errors import error_response
from llmserve.api.inference import add_inference_routes
from llmserve.generation.errors import InvalidRequest, ServingError, Unavailable
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.serving.catalog import Catalog
from llmserve.serving.model import ServedModel

_HEALTH = ("/health/live", "/health/ready")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    catalog: Catalog,
    metrics: FrontendMetrics,
    scrape: Callable[[], Awaitable[str]],
    *,
    api_keys: Sequence[str] = (),
    public_metrics: bool = False,
    ignore_unknown_fields: bool = False,
) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    add_inference_routes(app, catalog, metrics, ignore_unknown=ignore_unknown_fields)
    _add_model_routes(app, catalog)
    _add_operator_routes(app, catalog, scrape)

    @app.exception_handler(ServingError)
    async def serving_error(_: Request, error: ServingError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = error_response(InvalidRequest(message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    if api_keys:
        public = (*_HEALTH, "/metrics") if public_metrics else _HEALTH
        app.add_middleware(RequireKey, keys=api_keys, public=public)
    return app


def _add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    def describe(name: str, model: ServedModel) -> dict[str, Any]:
        parent = {"parent": model.card.names[0]} if model.adapter else {}
        return {
            "id": name,
            "object": "model",
            "created": model.created,
            "owned_by": "llmserve",
            "max_model_len": model.card.context_length,  # vLLM's name for it, which clients know.
            **parent,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        catalog.require_loaded()
        listed = [describe(name, model) for name, model in catalog.listed.items()]
        return JSONResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(describe(name, catalog.get(name)))


def _add_operator_routes(
    app: FastAPI, catalog: Catalog, scrape: Callable[[], Awaitable[str]]
) -> None:
    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(), media_type=_PROMETHEUS_TEXT)

    @app.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"status": "live"})

    @app.get("/health/ready")
    async def ready() -> Response:
        catalog.require_loaded()
        if not await catalog.is_ready():
            raise Unavailable("No model can serve.")
        return JSONResponse({"status": "ready"})
