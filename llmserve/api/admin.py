"""Managing models. Each route answers when it is done, and carries on if its client leaves."""

import contextlib
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from llmserve.api.body import read_body
from llmserve.api.openai.models import describe, named
from llmserve.api.parsing import Wire, parse
from llmserve.control.model_control import ModelControl
from llmserve.control.promotion import Rollout, Schedule, Strategy, promote, roll_back
from llmserve.protocol.errors import InvalidRequest

_LARGEST_ORDER = 4096


class Order(Wire):
    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class PromoteOrder(Order):
    steps: list[Annotated[float, Field(gt=0, le=100)]] = Field([s * 100 for s in Schedule.shares])
    step_seconds: Annotated[float, Field(ge=0, le=86_400)] = Schedule.seconds
    strategy: Strategy = Schedule.strategy


_Order = TypeVar("_Order", bound=Wire)


def admin_routes(control: ModelControl) -> APIRouter:
    routes, registry = APIRouter(), control.fleet.registry

    async def read(request: Request, shape: type[_Order]) -> _Order:
        body = await read_body(request.scope, request.receive, _LARGEST_ORDER)
        registry.require_loaded()
        return parse(body or b"{}", shape, ignore_unknown=False)

    def outcome(name: str, rollout: Rollout) -> Response:
        missed = [n for n, each in control.fleet.replicas.items() if not each.is_reachable]
        versions = {"live": rollout.live, "previous": rollout.previous}
        return JSONResponse({"model": name, **versions, "unreachable": missed})

    @routes.get("/admin/models")
    async def list_versions() -> Response:
        return JSONResponse({"object": "list", "data": await control.describe()})

    @routes.post("/admin/models/{name:path}/load")
    @routes.post("/v1/models/{name:path}/load")  # As on Triton's own frontend.
    async def load(name: str, request: Request) -> Response:
        await control.load(name, (await read(request, Order)).version)
        with contextlib.suppress(InvalidRequest):  # A model that generates no text is not in it.
            return JSONResponse(describe(registry, name))
        return JSONResponse(named(name))

    @routes.post("/admin/models/{name:path}/unload")
    @routes.post("/v1/models/{name:path}/unload")
    async def unload(name: str, request: Request) -> Response:
        await control.unload(name, (await read(request, Order)).version)
        return JSONResponse({"status": "success", "model": name})

    @routes.post("/admin/models/{name:path}/promote")
    async def promote_version(name: str, request: Request) -> Response:
        order = await read(request, PromoteOrder)
        schedule = Schedule(
            [step / 100 for step in order.steps], order.step_seconds, order.strategy
        )
        return outcome(name, await promote(control, name, order.version, schedule))

    @routes.post("/admin/models/{name:path}/rollback")
    async def rollback(name: str, request: Request) -> Response:
        await read(request, Wire)
        return outcome(name, await roll_back(control, name))

    return routes
