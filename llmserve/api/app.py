"""The application."""

from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI
from starlette.middleware.cors import CORSMiddleware

from llmserve.api.admin import admin_routes
from llmserve.api.auth import AccessPolicy, AuthMiddleware
from llmserve.api.handler import AppState
from llmserve.api.health import create_health_app
from llmserve.api.inference import add_inference_routes
from llmserve.api.kserve.routes import add_kserve_routes
from llmserve.api.openai.models import add_model_routes
from llmserve.api.page import add_page
from llmserve.api.request_log import LogOptions, RequestLogMiddleware
from llmserve.control.model_control import ModelControl


def create_app(
    state: AppState,
    scrape: Callable[[], Awaitable[str]],
    access: AccessPolicy,
    control: ModelControl | None = None,
    is_live: Callable[[], bool] = lambda: True,
    log_options: LogOptions | None = None,
) -> FastAPI:
    async def check_ready() -> None:
        state.admission.check_open()
        await state.registry.check_ready()

    app = create_health_app(scrape, check_ready, is_live)
    add_inference_routes(app, state)
    add_kserve_routes(app, state, access)
    if control:
        app.include_router(admin_routes(control), dependencies=[Depends(access.require_admin)])
    add_model_routes(app, state.registry)
    add_page(app)
    app.add_middleware(AuthMiddleware, access=access)
    if access.origins:  # Outside the guard: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(RequestLogMiddleware, log_options=log_options or LogOptions())
    return app
