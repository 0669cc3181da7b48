"""/openapi.json. The routes read their own bodies, so FastAPI has to be told their shapes."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema


def describe_bodies(app: FastAPI, shapes: Mapping[str, type[BaseModel]]) -> None:
    plain = app.openapi

    @cache
    def described() -> dict[str, Any]:
        document = plain()
        references, schemas = models_json_schema(
            [(shape, "validation") for shape in shapes.values()],
            ref_template="#/components/schemas/{model}",
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, shape in shapes.items():
            content = {"application/json": {"schema": references[shape, "validation"]}}
            operation = {
                "requestBody": {"required": True, "content": content},
                "responses": {"200": {"description": "As in OpenAI's or vLLM's API."}},
            }
            document["paths"][path] = {"post": operation}
        return document

    app.openapi = described  # type: ignore[method-assign]
