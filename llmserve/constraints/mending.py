"""Makes what sense it can of a faulty schema, for a tool that is not strict."""

import json
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from llmserve.constraints.schema import portable_pattern
from llmserve.constraints.subschemas import IN_PLACE, NESTED, Schema, resolve_ref, walk

# Gemini's clients write the types in capitals, and those in Python use its names for them.
_TYPES = {
    **{name: name for name in ("object", "array", "string", "integer", "number", "boolean")},
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "none": "null",
    "null": "null",
}
_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
# These change how references resolve, or which draft applies. A mended schema is in the newest.
_IDENTIFIERS = ("$schema", "$id", "id", "$dynamicRef", "$recursiveRef")
_MAX_PROPERTIES_TRIED = 64


def usable_schema(text: str, is_usable: Callable[[str], bool]) -> str:
    """Returns the most that `is_usable` accepts of a schema, or else only the schema's type."""
    schema = mended(json.loads(text))
    if is_usable(whole := json.dumps(schema)):
        return whole
    # Its keywords are each valid, so they contradict each other or are beyond a limit.
    root = schema | (found[1] if (found := resolve_ref(schema, schema)) else {})
    shared = _only(schema, *_DEFINITIONS)
    listed = root.get("properties", {})
    types = {name: _only(node, "type") for name, node in listed.items()}
    usable = {
        name: node
        for name, node in list(listed.items())[:_MAX_PROPERTIES_TRIED]
        if is_usable(json.dumps({"properties": {name: node}, "required": [name]} | shared))
    }
    outline = _only(root, "type", "required")
    candidates = (
        outline | {"properties": types | usable} | shared,
        outline | {"properties": types},
    )
    texts = map(json.dumps, candidates if listed else ())
    return next(filter(is_usable, texts), json.dumps(_only(root, "type")))


def mended(schema: Schema) -> Schema:
    """Corrects each invalid keyword whose meaning is plain and removes the others, in place."""
    for _, node in walk(schema, unused=True):
        _modernise(node)
        for keyword, value in list(node.items()):
            node[keyword] = value = _corrected(keyword, value)
            if keyword in _IDENTIFIERS or not _is_valid(keyword, value):
                del node[keyword]
    nodes = [node for _, node in walk(schema, unused=True)]
    for node in nodes:
        if "$ref" in node and not resolve_ref(schema, node):
            del node["$ref"]
    return schema


def _modernise(node: Schema) -> None:
    """Rewrites the forms of drafts 3 to 7 that the newest draft does not have."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if node.get(flag) is True:
            node[flag] = node.pop(bound, None)
    if isinstance(listed := node.get("properties"), dict):
        flagged = [
            name for name in listed if _only(listed[name], "required").get("required") is True
        ]
        if flagged:
            node["required"] = [*_as_list(node.get("required")), *flagged]


def _corrected(keyword: str, value: Any) -> Any:
    if keyword == "type" and value is not None:
        names = list(dict.fromkeys(_TYPES.get(str(name).lower()) for name in _as_list(value)))
        return names[0] if len(names) == 1 else names
    if keyword == "required":
        return list(dict.fromkeys(name for name in _as_list(value) if isinstance(name, str)))
    if keyword == "pattern" and isinstance(value, str):
        return portable_pattern(value)
    if keyword in _MAPS and isinstance(value, dict):
        return {name: _as_schema(child) for name, child in value.items()}
    if keyword in _LISTS and isinstance(value, list):
        return list(map(_as_schema, value))
    return _as_schema(value) if keyword == "items" else value


def _is_valid(keyword: str, value: Any) -> bool:
    """Checks one keyword, but not the subschemas in it, which are mended in their turn."""
    if keyword == "$ref":
        return isinstance(value, str)
    if keyword == "enum":
        return isinstance(value, list) and bool(value)
    if keyword in (*_MAPS, "dependencies") and isinstance(value, dict):
        value = {name: {} if isinstance(child, dict) else child for name, child in value.items()}
    elif keyword in _LISTS and isinstance(value, list):
        value = [{}] * len(value)
    elif keyword in (*IN_PLACE, *NESTED) and isinstance(value, dict):
        value = {}
    try:
        jsonschema_rs.validator_for({keyword: value}, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return False
    return True


def _as_schema(value: Any) -> Any:
    if isinstance(value, dict | bool):
        return value
    return {"type": value} if isinstance(value, str) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _only(node: Any, *keywords: str) -> Schema:
    return {key: node[key] for key in keywords if key in node} if isinstance(node, dict) else {}
