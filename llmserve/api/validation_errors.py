"""pydantic's validation errors, as one error that names the field."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import ErrorDetails

from llmserve.protocol.errors import InvalidRequest, Unsupported


def explain(faults: list[ErrorDetails], body: dict[str, Any]) -> InvalidRequest:
    # A union reports once per alternative. The one that got furthest is what the client meant.
    path, fault = max(
        (
            (_path(fault, body), fault)
            for fault in faults
            if fault["loc"][:1] == faults[0]["loc"][:1]
        ),
        key=lambda found: (len(found[0]), not found[1]["type"].endswith("_type")),
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    match fault["type"]:
        case "extra_forbidden":
            return Unsupported(param, "this server does not implement it")
        case "unsupported":
            return Unsupported(param, fault["msg"])
        case "missing" | "union_tag_not_found":
            return InvalidRequest(f"Missing required parameter: '{param}'.", param=param)
        case "union_tag_invalid":
            reason = f"expected one of {fault['ctx']['expected_tags']}"
        case "too_long":
            reason = f"it is above the limit of {fault['ctx']['max_length']} items"
        case "model_type" | "model_attributes_type":
            reason = "expected an object"
        case _:
            reason = fault["msg"].removeprefix("Value error, ")
    return InvalidRequest(f"Invalid '{param}': {reason}.", param=param)


def _path(fault: ErrorDetails, body: Any) -> list[str | int]:
    """The fault's place in the body, without the labels of unions that pydantic mixes in."""
    steps = list(fault["loc"])
    last = [steps.pop()] if fault["type"] in ("missing", "extra_forbidden") else []
    if fault["type"].startswith("union_tag"):
        last = ["role" if fault["ctx"]["discriminator"] == "'role'" else "type"]
    return (
        max(_readings(steps, body), key=lambda found: (_is_at(fault, found[1]), len(found[0])))[0]
        + last
    )


def _readings(steps: list[str | int], value: Any) -> Iterator[tuple[list[str | int], Any]]:
    """Each way to follow `steps`. A label can be a key too, as in {"type": "text", "text": ...}."""
    if not steps:
        yield [], value
        return
    step, *rest = steps
    if _has(value, step):
        for path, end in _readings(rest, value[step]):
            yield [step, *path], end
    if isinstance(step, str):
        yield from _readings(rest, value)


def _has(value: Any, step: str | int) -> bool:
    if isinstance(value, list):
        return isinstance(step, int) and step < len(value)
    return isinstance(value, dict) and step in value


def _is_at(fault: ErrorDetails, value: Any) -> bool:
    given = fault["input"]
    if fault["type"] == "extra_forbidden":
        return isinstance(value, dict) and value.get(fault["loc"][-1]) is given
    if isinstance(given, dict) and isinstance(value, dict):  # A copy, without what was unset.
        return all(value.get(name) is item for name, item in given.items())
    return given is value
