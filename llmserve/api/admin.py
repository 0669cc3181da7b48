"""Serves the routes that manage models. Each runs to its end, even if its client leaves."""

import contextlib
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field

from llmserve.api.body import read_body
from llmserve.api.openai.models import describe, model_object
from llmserve.api.parsing import RequestObject, parse
from llmserve.control.adapters import AdapterControl
from llmserve.control.model_control import ModelControl
from llmserve.control.promotion import Rollout, Schedule, Strategy, promote, roll_back
from llmserve.protocol.errors import InvalidRequest, Unsupported

_MAX_BODY_BYTES = 4096


class VersionBody(RequestObject):
    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class PromoteBody(VersionBody):
    steps: list[Annotated[float, Field(gt=0, le=100)]] = Field([s * 100 for s in Schedule.shares])
    step_seconds: Annotated[float, Field(ge=0, le=86_400)] = Schedule.seconds
    strategy: Strategy = Schedule.strategy


class AdapterBody(VersionBody):
    """vLLM has one model, so its bodies lack `model` and `version`."""

    lora_name: Annotated[str, Field(min_length=1, max_length=200)]
    model: str | None = None


class LoadAdapterBody(AdapterBody):
    lora_path: Annotated[str, Field(pattern=r"^[^\p{C}]+$")]
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapterBody(AdapterBody):
    lora_int_id: int | None = None
    """vLLM ignores this too."""


_Body = TypeVar("_Body", bound=RequestObject)


def admin_routes(control: ModelControl) -> APIRouter:
    routes, fleet, registry = APIRouter(), control.fleet, control.fleet.registry
    adapters = AdapterControl(control)

    async def read(request: Request, body_type: type[_Body]) -> _Body:
        body = await read_body(request.scope, request.receive, _MAX_BODY_BYTES)
        if not fleet.is_starting:  # A load that hangs at start-up can be called off too.
            registry.require_loaded()
        return parse(body or b"{}", body_type, ignore_unknown=False)

    def rollout_response(name: str, rollout: Rollout) -> Response:
        unreachable = [n for n, replica in fleet.replicas.items() if not replica.is_reachable]
        versions = {"live": rollout.live, "previous": rollout.previous}
        return JSONResponse({"model": name, **versions, "unreachable": unreachable})

    @routes.get("/admin/models")
    async def list_versions() -> Response:
        return JSONResponse({"object": "list", "data": await control.describe()})

    @routes.post("/admin/models/{name:path}/load")
    @routes.post("/v1/models/{name:path}/load")  # Triton's own frontend has this path too.
    async def load(name: str, request: Request) -> Response:
        await control.load(name, (await read(request, VersionBody)).version)
        with contextlib.suppress(InvalidRequest):  # /v1/models describes no tensor model.
            return JSONResponse(describe(registry, name))
        return JSONResponse(model_object(name))

    @routes.post("/admin/models/{name:path}/unload")
    @routes.post("/v1/models/{name:path}/unload")
    async def unload(name: str, request: Request) -> Response:
        await control.unload(name, (await read(request, VersionBody)).version)
        return JSONResponse({"status": "success", "model": name})

    @routes.post("/admin/models/{name:path}/promote")
    async def promote_version(name: str, request: Request) -> Response:
        body = await read(request, PromoteBody)
        schedule = Schedule([step / 100 for step in body.steps], body.step_seconds, body.strategy)
        return rollout_response(name, await promote(control, name, body.version, schedule))

    @routes.post("/admin/models/{name:path}/rollback")
    async def rollback(name: str, request: Request) -> Response:
        await read(request, RequestObject)
        return rollout_response(name, await roll_back(control, name))

    @routes.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        body = await read(request, LoadAdapterBody)
        name = body.lora_name
        if body.is_3d_lora_weight:
            raise Unsupported("is_3d_lora_weight", "the layout is taken from the base model")
        if "@" in name or not name.isprintable():  # NAME@VERSION is how clients pin a version.
            raise InvalidRequest("'lora_name' must be printable, without '@'.", param="lora_name")
        await adapters.load(
            name, body.lora_path, body.model, body.version, in_place=body.load_inplace
        )
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @routes.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        body = await read(request, UnloadAdapterBody)
        await adapters.unload(body.lora_name, body.model, body.version)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return routes
