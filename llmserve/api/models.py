"""/v1/models, and loading and unloading under it."""

import contextlib
import time
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from llmserve.generation.errors import InvalidRequest, ModelNotFound
from llmserve.serving.catalog import Catalog
from llmserve.serving.control import ModelControl
from llmserve.serving.model import ServedModel


def add_model_routes(app: FastAPI, catalog: Catalog, control: ModelControl | None) -> None:
    def controller() -> ModelControl:
        if control is None:
            raise InvalidRequest("Loading and unloading need --model-control-mode explicit.")
        catalog.require_loaded()
        return control

    @app.get("/v1/models")
    async def list_models() -> Response:
        catalog.require_loaded()
        listed = [_describe(name, model) for name, model in catalog.listed.items()]
        return JSONResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(_describe(name, catalog.get(name)))

    @app.post("/v1/models/{name:path}/load")
    async def load_model(name: str) -> Response:
        await controller().load(name)
        with contextlib.suppress(ModelNotFound):  # A model that generates no text is not in it.
            return JSONResponse(_describe(name, catalog.get(name)))
        return JSONResponse(_named(name, int(time.time())))

    @app.post("/v1/models/{name:path}/unload")
    async def unload_model(name: str) -> Response:
        await controller().unload(name)
        return JSONResponse({"status": "success", "model": name})


def _named(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "llmserve"}


def _describe(name: str, model: ServedModel) -> dict[str, Any]:
    return _named(name, model.created) | {
        "max_model_len": model.card.context_length,  # vLLM's name for it, which clients know.
        "capabilities": model.capabilities,
        **({"parent": model.card.names[0]} if model.adapter else {}),
    }
