"""Serves /v2, without Triton's routes for its repository, shared memory, traces and log."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from llmserve import __version__
from llmserve.api.auth import AccessPolicy, ApiGroup
from llmserve.api.body import inflate
from llmserve.api.handler import AppState, Endpoint, RequestHandler
from llmserve.api.headers import header
from llmserve.api.http_protocol import HttpProtocol
from llmserve.api.kserve.errors import PREFIX, error_body
from llmserve.api.kserve.messages import JSON_LENGTH, read
from llmserve.inference.retry import call_with_retries
from llmserve.protocol.errors import Unavailable
from llmserve.routing.route import Route
from llmserve.routing.tensor_model import TensorModel

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_INFER_OR_STATS = re.compile(r"/v2/models/[^/]+(?:/versions/[^/]+)?/(infer|stats)$")
_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "parameters"),
    *("schedule_policy", "sequence", "statistics"),
)
# Up to this size, converting tensors takes about a millisecond, so it needs no thread.
_MAX_INLINE_BYTES = 16 * 2**10

_Result = TypeVar("_Result")


def _add_routes(app: FastAPI, state: AppState, access: AccessPolicy) -> None:
    @app.get("/v2")
    async def server() -> Response:
        return JSONResponse({"name": "llmserve", "version": __version__, "extensions": _EXTENSIONS})

    @app.get("/v2/models/stats")
    async def all_statistics(request: Request) -> Response:
        registry = state.registry_for(request.scope)
        registry.require_loaded()
        return await _statistics(*registry.table.kserve.values())

    infer = Endpoint(state, "infer", _infer, error_body)
    for path in _MODEL_PATHS:
        infer.add_to(app, f"{path}/infer")
        extra = [Depends(_declare_version)] if "{version}" in path else []
        routes = _model_routes(state, access.is_admin)
        app.include_router(routes, prefix=path, dependencies=extra)


def _model_routes(state: AppState, is_admin: Callable[[Request], bool]) -> APIRouter:
    routes = APIRouter()

    def route_of(name: str, request: Request) -> Route[TensorModel]:
        return state.registry_for(request.scope).kserve_route(name)

    @routes.get("")
    async def metadata(name: str, request: Request) -> Response:
        route, version = route_of(name, request), _version(request)
        model = route.pinned(version).live_model.any_backend
        tensors = {
            key: [{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in side.values()]
            for key, side in (("inputs", model.inputs), ("outputs", model.outputs))
        }
        versions = [version] if version else [str(number) for number in sorted(route.versions)]
        platform = model.loaded.config.platform or model.loaded.config.backend
        return JSONResponse({"name": name, "versions": versions, "platform": platform, **tensors})

    @routes.get("/ready")
    async def ready(name: str, request: Request) -> Response:
        if not await route_of(name, request).pinned(_version(request)).is_ready():
            raise Unavailable("The model is not ready.")
        return JSONResponse({"name": name, "ready": True})

    @routes.get("/config")
    async def config(name: str, request: Request) -> Response:
        model = route_of(name, request).pinned(_version(request)).live_model
        found = await model.any_backend.config()
        if not is_admin(request):  # A model's parameters hold paths, and sometimes secrets.
            del found["parameters"]
        return JSONResponse(found)

    @routes.get("/stats")
    async def statistics(name: str, request: Request) -> Response:
        route, version = route_of(name, request), _version(request)
        return await _statistics(route.pinned(version) if version else route)

    return routes


async def _statistics(*routes: Route[TensorModel]) -> Response:
    models = (route.versions[v][0] for route in routes for v in sorted(route.versions))
    found = await asyncio.gather(*(model.statistics() for model in models))
    return JSONResponse({"model_stats": [row for rows in found for row in rows]})


async def _declare_version(version: str) -> None:
    """Lists `version` in /openapi.json. On a route, it would be a query where the path lacks it."""


def _version(request: Request) -> str | None:
    return request.path_params.get("version")


async def _infer(handler: RequestHandler, raw: bytes) -> None:
    scope, body_options = handler.scope, handler.state.body_options
    name, version = scope["path_params"]["name"], scope["path_params"].get("version")
    route = handler.state.registry_for(scope).kserve_route(name)
    handler.meter.identify(route.family)
    if (encoding := header(scope, b"content-encoding").lower()) not in (b"", b"identity"):
        raw = await asyncio.to_thread(inflate, raw, encoding, body_options.max_body_bytes)
        handler.slot.hold_body(len(raw))

    json_length = header(scope, JSON_LENGTH.encode())
    reader = partial(read, raw, json_length, ignore_unknown=body_options.ignore_unknown_fields)
    request = await _convert(reader, len(raw))
    route = route.pinned(version) if version else route
    version_used, result = await call_with_retries(route, request.call, handler.meter)

    handler.headers["x-model-version"] = str(version_used)
    size = sum(len(tensor.content) for tensor in result.outputs.values())
    response = await _convert(partial(request.reply, name, version_used, result), size)
    await handler.send_response(response)


async def _convert(work: Callable[[], _Result], size: int) -> _Result:
    return work() if size <= _MAX_INLINE_BYTES else await asyncio.to_thread(work)


def _api_group(path: str) -> ApiGroup:
    if match := _INFER_OR_STATS.match(path):
        return "inference" if match[1] == "infer" else "metrics"
    if path == "/v2/models/stats":
        return "metrics"
    return "model-repository" if path.startswith("/v2/models") else "inference"


KSERVE = HttpProtocol(PREFIX, error_body, add_other_routes=_add_routes, api_group=_api_group)
