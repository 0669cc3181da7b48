"""Rewrites a JSON Schema in the subset that every engine takes, including those on xgrammar."""

from typing import Any

from llmserve.constraints.schema_grammar import strict_error
from llmserve.constraints.subschemas import Path, Schema, resolve_ref

_EXACT = ("type", "enum", "const")
# These keywords are passed on, but only some releases enforce them, or only in some combinations.
_UNCERTAIN = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
)
_DROPPED = ("multipleOf", "minProperties", "maxProperties", "patternProperties", "additionalItems")
# Engines ignore the siblings of these keywords.
_EXCLUSIVE = ("$ref", "anyOf", "enum", "const")


class PortableSchemas:
    """Rewrites any number of schemas so that they can be nested in one that has `definitions`."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def add(self, schema: Schema, param: str, *, strict: bool) -> Any:
        """Returns a schema that may accept more than `schema`, or raises if `strict` forbids it."""
        self._root = schema
        self._inexact: list[Path] = []
        self._pending: list[tuple[str, Path, Schema]] = []
        rewritten = self._rewrite(schema, ())
        while self._pending:
            name, path, target = self._pending.pop()
            self.definitions[name] = self._rewrite(target, path)
        if strict and self._inexact:
            raise strict_error(param, self._inexact[0])
        return rewritten

    def _rewrite(self, node: Any, path: Path) -> Any:
        if not isinstance(node, dict):
            return node
        plain = {key: node[key] for key in _EXACT if key in node}
        # In draft 4 an exclusive bound is a flag.
        plain |= {k: node[k] for k in _UNCERTAIN if not isinstance(node.get(k, False), bool)}
        self._inexact += [(*path, key) for key in (*_UNCERTAIN, *_DROPPED) if key in node]
        plain |= self._object(node, path) | self._array(node, path) | self._union(node, path)
        if "$ref" in node:
            plain |= self._reference(node, path)
        exclusive = next((key for key in _EXCLUSIVE if key in plain), None)
        siblings = plain.keys() - {exclusive} - ({"type"} if exclusive in _EXACT else set())
        if exclusive and siblings:
            self._inexact.append((*path, min(siblings)))
        return plain

    def _object(self, node: Schema, path: Path) -> Schema:
        if node.keys().isdisjoint({"properties", "required", "additionalProperties"}):
            # Without this, xgrammar may take an object that lists no properties to have none.
            return {"additionalProperties": True} if node.get("type") == "object" else {}
        others = True if "patternProperties" in node else node.get("additionalProperties", True)
        others = self._rewrite(others, (*path, "additionalProperties"))
        listed = {
            name: self._rewrite(child, (*path, "properties", name))
            for name, child in node.get("properties", {}).items()
            if child is not False
        }
        if len(listed) < len(node.get("properties", {})) and others is not False:
            self._inexact.append((*path, "properties"))
        required = node.get("required", [])
        unlisted: Schema = {
            name: {} if others is True else others for name in required if name not in listed
        }
        return {
            "properties": listed | unlisted,
            "required": required,
            "additionalProperties": others,
        }

    def _array(self, node: Schema, path: Path) -> Schema:
        key = "prefixItems" if "prefixItems" in node else "items"
        if isinstance(node.get(key), list):
            self._inexact.append((*path, key))
            first = [self._rewrite(item, (*path, key, i)) for i, item in enumerate(node[key])]
            rest = node.get("items" if key == "prefixItems" else "additionalItems", True)
            return {"prefixItems": first, "items": self._rewrite(rest, (*path, "items"))}
        return {"items": self._rewrite(node["items"], (*path, "items"))} if "items" in node else {}

    def _union(self, node: Schema, path: Path) -> Schema:
        given = [key for key in ("anyOf", "oneOf", "allOf") if key in node]
        usable = next((key for key in given if key != "allOf" or len(node[key]) == 1), None)
        # A `oneOf` gets this far under `strict` only if its branches exclude each other.
        self._inexact += [(*path, key) for key in given if key != usable]
        if not usable:
            return {}
        branches = enumerate(node[usable])
        return {"anyOf": [self._rewrite(branch, (*path, usable, i)) for i, branch in branches]}

    def _reference(self, node: Schema, path: Path) -> Schema:
        if not (found := resolve_ref(self._root, node)):
            self._inexact.append((*path, "$ref"))
            return {}
        if id(found[1]) not in self._names:
            name = self._names[id(found[1])] = f"d{len(self._names)}"
            self._pending.append((name, *found))
        return {"$ref": f"#/$defs/{self._names[id(found[1])]}"}
