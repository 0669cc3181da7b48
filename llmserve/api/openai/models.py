"""Serves /v1/models."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from llmserve.api.handler import AppState
from llmserve.routing.registry import ModelRegistry


def add_model_routes(app: FastAPI, state: AppState) -> None:
    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        registry = state.registry_for(request.scope)
        registry.require_loaded()
        listed = [describe(registry, name) for name in registry.table.listed]
        return JSONResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        return JSONResponse(describe(state.registry_for(request.scope), name))


def model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "llmserve"}


def describe(registry: ModelRegistry, name: str) -> dict[str, Any]:
    model = registry.table.listed.get(name) or registry.get(name)
    parent = model.card.names[0]
    return model_object(name) | {
        "created": model.created,
        "max_model_len": model.card.context_length,  # Clients know this name from vLLM.
        "capabilities": model.capabilities,
        "formats": model.formats and model.formats.describe(),
        "version": model.version,
        "versions": sorted(registry.table.text[registry.family_of(name) or ""].versions),
        **({"parent": parent} if model.adapter and parent in registry.table.by_name else {}),
    }
