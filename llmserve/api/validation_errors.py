"""Turns pydantic's validation errors into one error that names the field."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import ErrorDetails

from llmserve.protocol.errors import InvalidRequest, Unsupported


def explain(errors: list[ErrorDetails], body: dict[str, Any]) -> InvalidRequest:
    # A union reports once per alternative. The one that got furthest is what the client meant.
    paths = [(_path(e, body), e) for e in errors if e["loc"][:1] == errors[0]["loc"][:1]]
    path, error = max(paths, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    match error["type"]:
        case "extra_forbidden" | "content_forbidden":
            return Unsupported(param, "this server does not implement it")
        case "unsupported":
            return Unsupported(param, error["msg"])
        case "missing" | "union_tag_not_found":
            return InvalidRequest(f"Missing required parameter: '{param}'.", param=param)
        case "union_tag_invalid":
            reason = f"expected one of {error['ctx']['expected_tags']}"
        case "too_long":
            reason = f"it is above the limit of {error['ctx']['max_length']} items"
        case "model_type" | "model_attributes_type":
            reason = "expected an object"
        case _:
            reason = error["msg"].removeprefix("Value error, ")
    return InvalidRequest(f"Invalid '{param}': {reason}.", param=param)


def _path(error: ErrorDetails, body: Any) -> list[str | int]:
    """Returns the error's path in the body, without the union labels that pydantic mixes in."""
    steps = list(error["loc"])
    last = [steps.pop()] if error["type"] in ("missing", "extra_forbidden") else []
    if error["type"] == "content_forbidden":
        last = [error["ctx"]["field"]]
    if error["type"].startswith("union_tag"):
        last = ["role" if error["ctx"]["discriminator"] == "'role'" else "type"]
    paths = _follow(steps, body)
    return max(paths, key=lambda pair: (_is_about(error, pair[1]), len(pair[0])))[0] + last


def _follow(steps: list[str | int], value: Any) -> Iterator[tuple[list[str | int], Any]]:
    """Yields each way to follow `steps`, because a union's label, like "text", can be a key too."""
    if not steps:
        yield [], value
        return
    step, *rest = steps
    if _has(value, step):
        for path, end in _follow(rest, value[step]):
            yield [step, *path], end
    if isinstance(step, str):
        yield from _follow(rest, value)


def _has(value: Any, step: str | int) -> bool:
    if isinstance(value, list):
        return isinstance(step, int) and step < len(value)
    return isinstance(value, dict) and step in value


def _is_about(error: ErrorDetails, value: Any) -> bool:
    given = error["input"]
    if error["type"] == "extra_forbidden":
        return isinstance(value, dict) and value.get(error["loc"][-1]) is given
    if isinstance(given, dict) and isinstance(value, dict):  # It is a copy without unset fields.
        return all(value.get(name) is item for name, item in given.items())
    return given is value
