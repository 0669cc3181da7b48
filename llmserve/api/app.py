"""The application."""

from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from llmserve import __version__
from llmserve.api.access import Access, Guard
from llmserve.api.admin import admin_routes
from llmserve.api.errors import error_response
from llmserve.api.exchange import Door
from llmserve.api.inference import add_inference_routes
from llmserve.api.models import add_model_routes
from llmserve.generation.errors import InvalidRequest, ServingError, Unavailable
from llmserve.serving.control import ModelControl

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    door: Door,
    scrape: Callable[[], Awaitable[str]],
    access: Access,
    control: ModelControl | None = None,
    is_live: Callable[[], bool] = lambda: True,
) -> FastAPI:
    async def check_ready() -> None:
        door.admission.check_open()
        await door.catalog.check_ready()

    app = create_operator_app(scrape, check_ready, is_live)
    add_inference_routes(app, door)
    if control:
        app.include_router(admin_routes(control), dependencies=[Depends(access.require_admin)])
    add_model_routes(app, door.catalog)
    app.add_middleware(Guard, access=access)
    if access.origins:  # Outside the guard: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def create_operator_app(
    scrape: Callable[[], Awaitable[str]],
    check_ready: Callable[[], Awaitable[None]],
    is_live: Callable[[], bool] = lambda: True,
) -> FastAPI:
    """Metrics and health, which is all that a replica has."""
    app = FastAPI(title="llmserve", version=__version__, redirect_slashes=False)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await scrape(), media_type=_PROMETHEUS_TEXT)

    @app.get("/health/live")
    async def live() -> Response:
        if not is_live():
            raise Unavailable("Triton cannot be recovered.")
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
