"""Serves /v1/models to Anthropic's clients, which share that path with OpenAI's."""

from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from llmserve.api.conditional_route import ConditionalRoute
from llmserve.api.handler import AppState
from llmserve.api.headers import header
from llmserve.routing.registry import ModelRegistry


def _is_anthropic(scope: Scope) -> bool:
    """All of Anthropic's clients send this header."""
    return bool(header(scope, b"anthropic-version"))


def add_model_routes(app: FastAPI, state: AppState) -> None:
    async def list_models(request: Request) -> Response:
        registry = state.registry_for(request.scope)
        registry.require_loaded()
        names = list(registry.table.listed)
        ends = {"first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
        listed = [_describe(registry, name) for name in names]
        return JSONResponse({"data": listed, "has_more": False, **ends})

    async def get_model(request: Request) -> Response:
        registry = state.registry_for(request.scope)
        return JSONResponse(_describe(registry, request.path_params["name"]))

    app.router.routes.append(ConditionalRoute("/v1/models", list_models, _is_anthropic))
    app.router.routes.append(ConditionalRoute("/v1/models/{name:path}", get_model, _is_anthropic))


def _describe(registry: ModelRegistry, name: str) -> dict[str, Any]:
    model = registry.table.listed.get(name) or registry.get(name)
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.card.context_length,
        "max_tokens": model.card.context_length,
    }
