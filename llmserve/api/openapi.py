"""Adds the plain ASGI routes, which FastAPI cannot see, to /openapi.json."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema


def document_routes(app: FastAPI, body_types: Mapping[str, type[BaseModel]]) -> None:
    generate = app.openapi

    @cache
    def openapi() -> dict[str, Any]:
        document = generate()
        references, schemas = models_json_schema(
            [(body_type, "validation") for body_type in body_types.values()],
            ref_template="#/components/schemas/{model}",
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        responses = {"200": {"description": "The reply follows the route's protocol."}}
        for path, body_type in body_types.items():
            content = {"application/json": {"schema": references[body_type, "validation"]}}
            body = {"required": True, "content": content}
            document["paths"][path] = {"post": {"requestBody": body, "responses": responses}}
        return document

    app.openapi = openapi  # type: ignore[method-assign]
