"""/v1/models."""

import time
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from llmserve.serving.catalog import Catalog


def add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        catalog.require_loaded()
        listed = [describe(catalog, name) for name in catalog.listed]
        return JSONResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(describe(catalog, name))


def named(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "llmserve"}


def describe(catalog: Catalog, name: str) -> dict[str, Any]:
    model = catalog.listed.get(name) or catalog.get(name)
    return named(name) | {
        "created": model.created,
        "max_model_len": model.card.context_length,  # vLLM's name for it, which clients know.
        "capabilities": model.capabilities,
        "version": model.version,
        "versions": sorted(catalog.families[catalog.family_of(name) or ""].versions),
        **({"parent": model.card.names[0]} if model.adapter else {}),
    }
