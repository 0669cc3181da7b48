"""Serves /metrics to a key that has `models=`, which must not learn of other models or keys."""

import re
from collections.abc import Awaitable, Callable, Container

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Scope

from llmserve.api.auth import key_of
from llmserve.api.conditional_route import ConditionalRoute
from llmserve.api.handler import AppState

_FRONTENDS = re.compile(r"^(?:# \w+ )?llmserve_(?!key_|metrics_).*\n", re.MULTILINE)
_MODEL_LABEL = re.compile(r'[{,]model="((?:[^"\\]|\\.)*)"')


def _is_restricted(scope: Scope) -> bool:
    return key_of(scope).models is not None


def add_restricted_metrics(
    app: FastAPI, state: AppState, scrape: Callable[[], Awaitable[str]]
) -> None:
    async def metrics(request: Request) -> Response:
        registry = state.registry_for(request.scope)
        names = {*registry.states(), *(model.name for model in registry.table.listed.values())}
        return PlainTextResponse(_only_models(await scrape(), names))

    app.router.routes.insert(0, ConditionalRoute("/metrics", metrics, _is_restricted))


def _only_models(exposition: str, names: Container[str]) -> str:
    """Keeps the frontend's own series that are about these models, or about no model."""
    lines = ((line, _MODEL_LABEL.search(line)) for line in _FRONTENDS.findall(exposition))
    return "".join(line for line, model in lines if not model or model[1] in names)
