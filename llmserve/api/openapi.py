"""Completes /openapi.json with the bodies that FastAPI cannot see, and with reference.toml."""

import json
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from llmserve.api.admin import LoadAdapterBody, PromoteBody, UnloadAdapterBody, VersionBody
from llmserve.api.kserve.messages import InferBody

_Json = dict[str, Any]

# These routes read their own bodies.
_OTHER_BODIES: dict[str, type[BaseModel]] = {
    "/admin/models/{name}/load": VersionBody,
    "/admin/models/{name}/unload": VersionBody,
    "/admin/models/{name}/promote": PromoteBody,
    "/v1/models/{name}/load": VersionBody,
    "/v1/models/{name}/unload": VersionBody,
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
    "/v2/models/{name}/infer": InferBody,
    "/v2/models/{name}/versions/{version}/infer": InferBody,
}
# For a limit that follows a validator, pydantic writes its own keyword instead of JSON Schema's.
_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def document_routes(app: FastAPI, body_types: Mapping[str, type[BaseModel]]) -> None:
    """The document is public, so nothing in it may depend on the models or the settings."""
    generate = app.openapi

    @cache
    def openapi() -> _Json:
        document = generate()
        texts = tomllib.loads(files(__package__).joinpath("reference.toml").read_text("utf-8"))
        _add_bodies(document, {**body_types, **_OTHER_BODIES}, texts["examples"])
        _describe_routes(document, texts["routes"])
        _describe_fields(document["components"]["schemas"], texts["fields"], texts["classes"])
        document["info"]["description"] = texts["about"]
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_bodies(
    document: _Json, body_types: Mapping[str, type[BaseModel]], examples: Mapping[str, str]
) -> None:
    references, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types.values()],
        ref_template="#/components/schemas/{model}",
    )
    known = document.setdefault("components", {}).setdefault("schemas", {})
    known.update(_with_standard_limits(schemas["$defs"]))
    for path, body_type in body_types.items():
        content: _Json = {"schema": references[body_type, "validation"]}
        if example := examples.get(body_type.__name__):
            content["example"] = json.loads(example)
        operations = document["paths"].setdefault(path, {})
        operations.setdefault("post", _plain_operation(path))["requestBody"] = {
            "required": any(field.is_required() for field in body_type.model_fields.values()),
            "content": {"application/json": content},
        }


def _plain_operation(path: str) -> _Json:
    """Returns the entry of a plain ASGI route, which FastAPI does not list at all."""
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    responses = {"200": {"description": "The reply follows the route's protocol."}}
    return {"parameters": parameters, "responses": responses}


def _with_standard_limits(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_standard_limits, schema))
    if not isinstance(schema, dict):
        return schema
    names = _LIMITS if schema.get("type") in ("integer", "number") else {}
    return {names.get(key, key): _with_standard_limits(value) for key, value in schema.items()}


def _describe_routes(document: _Json, groups: Mapping[str, Mapping[str, str]]) -> None:
    """Gives each route its group and its summary, and puts the routes in the same order."""
    described: _Json = {}
    for group, summaries in groups.items():
        for route, summary in summaries.items():
            method, path = route.split()
            described[path] = document["paths"][path]
            described[path][method.lower()] |= {"tags": [group], "summary": summary}
    document["paths"] = described | document["paths"]
    document["tags"] = [{"name": group} for group in groups]


def _describe_fields(
    schemas: _Json, shared: Mapping[str, str], by_class: Mapping[str, Mapping[str, str]]
) -> None:
    for schema in schemas.values():
        descriptions = {**shared, **by_class.get(schema.get("title"), {})}
        for name, field in schema.get("properties", {}).items():
            if name in descriptions:
                field.setdefault("description", descriptions[name])
