"""Builds the ASGI application from the protocols, the admin routes and the middleware."""

from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI
from starlette.middleware.cors import CORSMiddleware

from llmserve.api.admin import admin_routes
from llmserve.api.anthropic.routes import ANTHROPIC
from llmserve.api.auth import AccessPolicy, ApiGroup, AuthMiddleware
from llmserve.api.errors import ErrorBody
from llmserve.api.handler import AppState, Endpoint
from llmserve.api.health import PROBE_PATHS, create_health_app
from llmserve.api.http_protocol import HttpProtocol
from llmserve.api.kserve.routes import KSERVE
from llmserve.api.openai.routes import OPENAI
from llmserve.api.openapi import document_routes
from llmserve.api.page import page
from llmserve.api.request_log import LogOptions, RequestLogMiddleware
from llmserve.api.restricted_metrics import add_restricted_metrics
from llmserve.api.scoring.routes import SCORING
from llmserve.control.model_control import ModelControl

# A path belongs to the first protocol whose prefix it has. OpenAI's prefix is empty, so it is last.
PROTOCOLS = (SCORING, KSERVE, ANTHROPIC, OPENAI)


def create_app(
    state: AppState,
    scrape: Callable[[], Awaitable[str]],
    access: AccessPolicy,
    control: ModelControl,
    is_live: Callable[[], bool] = lambda: True,
    log_options: LogOptions | None = None,
) -> FastAPI:
    app = create_health_app(scrape, state.check_ready, is_live, _error_body_for)
    add_restricted_metrics(app, state, scrape)
    app.include_router(admin_routes(control), dependencies=[Depends(access.require_admin)])
    for protocol in PROTOCOLS:
        protocol.add_other_routes(app, state, access)
        for route in reversed(protocol.routes):  # Each one goes in front of the one before.
            endpoint = Endpoint(state, route.metric_label, route.answer, protocol.error_body)
            endpoint.add_to(app, route.path)
    document_routes(app, {route.path: route.body_type for p in PROTOCOLS for route in p.routes})
    app.add_route("/", lambda _: page(), ["GET"], include_in_schema=False)
    app.add_middleware(AuthMiddleware, access, _api_group, _error_body_for)
    if access.origins:  # This runs before authentication, because a CORS preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(RequestLogMiddleware, log_options=log_options or LogOptions())
    return app


def _protocol_of(path: str) -> HttpProtocol:
    # With the slash, the prefix "/v1/messages/" takes "/v1/messages", and not "/v1/messages2".
    return next(protocol for protocol in PROTOCOLS if f"{path}/".startswith(protocol.prefix))


def _error_body_for(path: str) -> ErrorBody:
    return _protocol_of(path).error_body


def _api_group(path: str) -> ApiGroup:
    if path == "/metrics":
        return "metrics"
    if path.startswith("/admin"):
        return "model-repository"
    return "health" if path in PROBE_PATHS else _protocol_of(path).api_group(path)
