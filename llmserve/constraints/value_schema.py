"""Tells which types a JSON Schema allows at each place, for formats whose text does not."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

from llmserve.constraints.portable_schema import PortableSchemas
from llmserve.constraints.subschemas import Schema, resolve_ref, walk

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}

# These would mean something else if they moved from a part of an `allOf` to the whole.
_OF_ONE_PART = {"additionalProperties", "$id", "$anchor", "$defs", "definitions"}


def _type_of(value: Any) -> str:
    return _TYPES[type(value)]


class ValueSchema:
    """Views a schema as a union of branches of one type each, which may allow more than it."""

    def __init__(self, node: Any, definitions: Schema) -> None:
        self.node = node or node is not False
        self.definitions = definitions

    @classmethod
    def of(cls, schema: Schema) -> Self:
        portable, schema = PortableSchemas(), copy.deepcopy(schema)
        for _, node in reversed(list(walk(schema))):
            _state_members_directly(node, schema)
        return cls(portable.add(schema, "", strict=False), portable.definitions)

    @cached_property
    def branches(self) -> list[Schema]:
        return list(self._flatten(self.node, {}, set()))

    @cached_property
    def types(self) -> set[str]:
        return {branch["type"].replace("integer", "number") for branch in self.branches}

    def may_hold(self, value: Any) -> bool:
        """Checks only a value's type, and that it is listed where the values are."""
        return any(
            branch["type"].replace("integer", "number") == _type_of(value)
            and value in branch.get("enum", [value])
            for branch in self.branches
        )

    def child(self, node: Any) -> "ValueSchema":
        return ValueSchema(node, self.definitions)

    def member(self, key: str) -> "ValueSchema":
        """Returns the schema of an object's member. One that is forbidden may hold anything."""
        objects = (branch for branch in self.branches if branch["type"] == "object")
        found = (
            b.get("properties", {}).get(key, b.get("additionalProperties", {})) for b in objects
        )
        return self._any_of([node for node in found if node is not False])

    def item(self, index: int) -> "ValueSchema":
        arrays = (branch for branch in self.branches if branch["type"] == "array")
        rows = ([*branch.get("prefixItems", ()), branch.get("items", {})] for branch in arrays)
        return self._any_of([row[min(index, len(row) - 1)] for row in rows])

    def _any_of(self, nodes: list[Any]) -> "ValueSchema":
        return self.child({"anyOf": nodes} if nodes else {})

    def _flatten(self, node: Any, outer: Schema, seen: set[str]) -> Iterator[Schema]:
        if node is False:
            return
        node = _merged(outer, {} if node is True else node)
        if reference := node.pop("$ref", None):
            if reference not in seen:
                seen.add(reference)
                yield from self._flatten(self.definitions[reference.split("/")[-1]], node, seen)
        elif "anyOf" in node:
            for branch in node.pop("anyOf"):
                yield from self._flatten(branch, node, seen)
        elif "const" in node or "enum" in node:
            values = [node["const"]] if "const" in node else node["enum"]
            for kind in dict.fromkeys(map(_type_of, values)):
                yield {"type": kind, "enum": [value for value in values if _type_of(value) == kind]}
        else:
            implied = "object" if "properties" in node else "array" if "items" in node else None
            kinds = node.get("type") or implied or dict.fromkeys(_TYPES.values())
            yield from (node | {"type": k} for k in ([kinds] if isinstance(kinds, str) else kinds))


def _state_members_directly(node: Schema, root: Schema) -> None:
    """Restates `allOf` and `patternProperties`, whose types a portable schema would lose."""
    if len(node.get("allOf", ())) > 1:
        for part in (part for part in node.pop("allOf") if isinstance(part, dict)):
            part = (resolve_ref(root, part) or ((), part))[1]
            required = dict.fromkeys([*node.get("required", ()), *part.get("required", ())])
            properties = part.get("properties", {}) | node.get("properties", {})
            node.update({key: part[key] for key in part.keys() - node.keys() - _OF_ONE_PART})
            node.update(
                {"properties": properties, "required": list(required)} if properties else {}
            )
    if patterns := node.pop("patternProperties", None):
        others = [node["additionalProperties"]] if node.get("additionalProperties") else []
        node["additionalProperties"] = {"anyOf": [*patterns.values(), *others]}


def _merged(outer: Schema, inner: Schema) -> Schema:
    """Joins a union's own keywords with those of one of its branches."""
    merged = outer | inner
    if "properties" in outer and "properties" in inner:
        merged["properties"] = inner["properties"] | outer["properties"]
        merged["properties"] |= {key: node for key, node in inner["properties"].items() if node}
        merged["required"] = [*outer["required"], *inner["required"]]
    return merged
