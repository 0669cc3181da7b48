"""Finding one's way around a JSON Schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Path = tuple[str | int, ...]

# Keywords that hold schemas, by whether those apply to the same value or to its parts.
IN_PLACE = (
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "dependencies",
    "dependentSchemas",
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
            found = [((keyword, index), each) for index, each in enumerate(value)]
        elif keyword in _BY_NAME and isinstance(value, dict):
            found = [((keyword, name), each) for name, each in value.items()]
        else:
            found = [((keyword,), value)]
        yield from ((path, child) for path, child in found if isinstance(child, dict))


def referent(root: Schema, node: Schema) -> tuple[Path, Schema] | None:
    """What the node's `$ref` points at, if it is a JSON pointer into `root`."""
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
    """Each subschema that can apply, once. What the caller removes from a node is not visited."""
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
        if target := referent(root, node):
            pending.append(target)
        elif "$ref" in node:  # By anchor or id, so it could be any of them.
            pending += children(root, _DEFINITIONS)


def json_path(path: Path) -> str:
    def spell(step: str | int) -> str:
        return f".{step}" if str(step).lstrip("$").isidentifier() else f"[{step!r}]"

    return "$" + "".join(map(spell, path))
