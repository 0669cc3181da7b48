"""Walks a JSON Schema's subschemas, and resolves its references."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Path = tuple[str | int, ...]

# Subschemas under IN_PLACE keywords apply to the same value, and those under NESTED to its parts.
IN_PLACE = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("dependencies", "dependentSchemas"),
)
NESTED = (
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
)
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependencies", "dependentSchemas", *_DEFINITIONS)


def children(node: Schema, keywords: tuple[str, ...]) -> Iterator[tuple[Path, Schema]]:
    for keyword, value in node.items():
        found: list[tuple[Path, Any]]
        if keyword not in keywords:
            continue
        if isinstance(value, list):
            found = [((keyword, index), child) for index, child in enumerate(value)]
        elif keyword in _BY_NAME and isinstance(value, dict):
            found = [((keyword, name), child) for name, child in value.items()]
        else:
            found = [((keyword,), value)]
        yield from ((path, child) for path, child in found if isinstance(child, dict))


def resolve_ref(root: Schema, node: Schema) -> tuple[Path, Schema] | None:
    """Returns the path and target of the node's `$ref`, if that is a JSON pointer into `root`."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    path: list[str | int] = []
    target: Any = root
    try:
        for escaped in unquote(reference).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            path.append(int(step) if isinstance(target, list) else step)
            target = target[path[-1]]
    except (LookupError, TypeError, ValueError):
        return None
    return (tuple(path), target) if isinstance(target, dict) else None


def walk(root: Schema, *, unused: bool = False) -> Iterator[tuple[Path, Schema]]:
    """Yields each subschema that can apply, once. What the caller removes meanwhile is skipped."""
    pending: list[tuple[Path, Schema]] = [((), root)]
    seen: set[int] = set()
    while pending:
        path, node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        yield path, node
        keywords = (*IN_PLACE, *NESTED, *(_DEFINITIONS if unused else ()))
        pending += reversed([(path + step, child) for step, child in children(node, keywords)])
        if target := resolve_ref(root, node):
            pending.append(target)
        elif "$ref" in node:  # A reference by anchor or id could name any definition.
            pending += children(root, _DEFINITIONS)


def json_path(path: Path) -> str:
    def render(step: str | int) -> str:
        return f".{step}" if str(step).lstrip("$").isidentifier() else f"[{step!r}]"

    return "$" + "".join(map(render, path))
