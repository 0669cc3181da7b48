"""The application."""

from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI
from starlette.middleware.cors import CORSMiddleware

from llmserve.api.access import Access, Guard
from llmserve.api.admin import admin_routes
from llmserve.api.exchange import Door
from llmserve.api.inference import add_inference_routes
from llmserve.api.kserve.routes import add_kserve_routes
from llmserve.api.models import add_model_routes
from llmserve.api.operator import create_operator_app
from llmserve.api.page import add_page
from llmserve.api.records import Recorder, Recording
from llmserve.serving.control import ModelControl


def create_app(
    door: Door,
    scrape: Callable[[], Awaitable[str]],
    access: Access,
    control: ModelControl | None = None,
    is_live: Callable[[], bool] = lambda: True,
    recording: Recording | None = None,
) -> FastAPI:
    async def check_ready() -> None:
        door.admission.check_open()
        await door.catalog.check_ready()

    app = create_operator_app(scrape, check_ready, is_live)
    add_inference_routes(app, door)
    add_kserve_routes(app, door, access)
    if control:
        app.include_router(admin_routes(control), dependencies=[Depends(access.require_admin)])
    add_model_routes(app, door.catalog)
    add_page(app)
    app.add_middleware(Guard, access=access)
    if access.origins:  # Outside the guard: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(Recorder, recording=recording or Recording())
    return app
