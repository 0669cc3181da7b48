"""/v2. Triton's routes for its repository, shared memory, traces and log stay closed."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette import routing

from llmserve import __version__
from llmserve.api.auth import AccessPolicy, header
from llmserve.api.body import inflate
from llmserve.api.handler import AppState, Endpoint, RequestHandler
from llmserve.api.kserve.messages import JSON_LENGTH, read
from llmserve.inference.retry import call_with_retries
from llmserve.protocol.errors import Unavailable
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.route import Route
from llmserve.routing.tensor_model import TensorModel

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "parameters"),
    *("schedule_policy", "sequence", "statistics"),
)
# Up to this size, converting takes about a millisecond.
_QUICK = 16 * 2**10

_Result = TypeVar("_Result")


def add_kserve_routes(app: FastAPI, state: AppState, access: AccessPolicy) -> None:
    @app.get("/v2")
    async def server() -> Response:
        return JSONResponse({"name": "llmserve", "version": __version__, "extensions": _EXTENSIONS})

    @app.get("/v2/models/stats")
    async def all_statistics() -> Response:
        state.registry.require_loaded()
        return await _statistics(*state.registry.table.kserve.values())

    infer = Endpoint(state, "infer", partial(_infer, state))
    for path in _MODEL_PATHS:
        app.router.routes.append(routing.Route(f"{path}/infer", infer, methods=["POST"]))
        extra = [Depends(_declare_version)] if "{version}" in path else []
        routes = _model_routes(state.registry, access.is_admin)
        app.include_router(routes, prefix=path, dependencies=extra)


def _model_routes(registry: ModelRegistry, is_admin: Callable[[Request], bool]) -> APIRouter:
    routes = APIRouter()

    @routes.get("")
    async def metadata(name: str, request: Request) -> Response:
        route, version = registry.kserve_route(name), _version(request)
        model = route.pinned(version).live_model.any_backend
        tensors = {
            key: [{"name": t.name, "datatype": t.datatype, "shape": t.shape} for t in each.values()]
            for key, each in (("inputs", model.inputs), ("outputs", model.outputs))
        }
        versions = [version] if version else [str(number) for number in sorted(route.versions)]
        platform = model.loaded.config.platform or model.loaded.config.backend
        return JSONResponse({"name": name, "versions": versions, "platform": platform, **tensors})

    @routes.get("/ready")
    async def ready(name: str, request: Request) -> Response:
        if not await registry.kserve_route(name).pinned(_version(request)).is_ready():
            raise Unavailable("The model is not ready.")
        return JSONResponse({"name": name, "ready": True})

    @routes.get("/config")
    async def config(name: str, request: Request) -> Response:
        model = registry.kserve_route(name).pinned(_version(request)).live_model
        found = await model.any_backend.config()
        if not is_admin(request):  # They hold paths, and sometimes secrets.
            del found["parameters"]
        return JSONResponse(found)

    @routes.get("/stats")
    async def statistics(name: str, request: Request) -> Response:
        route, version = registry.kserve_route(name), _version(request)
        return await _statistics(route.pinned(version) if version else route)

    return routes


async def _statistics(*routes: Route[TensorModel]) -> Response:
    models = (route.versions[v][0] for route in routes for v in sorted(route.versions))
    found = await asyncio.gather(*(model.statistics() for model in models))
    return JSONResponse({"model_stats": [row for rows in found for row in rows]})


async def _declare_version(version: str) -> None:
    """For /openapi.json. Declared by the routes, it would be a query where the path has none."""


def _version(request: Request) -> str | None:
    return request.path_params.get("version")


async def _infer(state: AppState, handler: RequestHandler, raw: bytes) -> None:
    scope, body_options = handler.scope, state.body_options
    name, version = scope["path_params"]["name"], scope["path_params"].get("version")
    route = state.registry.kserve_route(name)
    handler.meter.identify(route.family)
    if (encoding := header(scope, b"content-encoding").lower()) not in (b"", b"identity"):
        raw = await asyncio.to_thread(inflate, raw, encoding, body_options.max_body_bytes)
        handler.slot.hold_body(len(raw))

    json_length = header(scope, JSON_LENGTH.encode())
    reader = partial(read, raw, json_length, ignore_unknown=body_options.ignore_unknown_fields)
    asked = await _here_if_quick(reader, len(raw))
    route = route.pinned(version) if version else route
    answered, result = await call_with_retries(route, asked.call, handler.meter)

    handler.headers["x-model-version"] = str(answered)
    size = sum(len(tensor.content) for tensor in result.outputs.values())
    await handler.respond(await _here_if_quick(partial(asked.reply, name, answered, result), size))


async def _here_if_quick(work: Callable[[], _Result], size: int) -> _Result:
    return work() if size <= _QUICK else await asyncio.to_thread(work)
