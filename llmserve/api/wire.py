"""Reading a request body into a wire type, with errors that name the field."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError
from starlette.requests import Request

from llmserve.generation.errors import BodyTooLarge, InvalidRequest, Unsupported

_LARGEST_BODY = 64 * 2**20
# What clients and gateways add to follow a request.
_TRACING_FIELD = re.compile(
    r"(x[-_]|litellm_)[\w-]+|(request|trace|span|session|correlation)_id|trace(parent|state)"
    r"|client_metadata"
)

# JSON has one kind of number, and some clients write every one with a fraction.
Integer = Annotated[
    int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
]


class Wire(BaseModel):
    """An object in a request. `null` means unset, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    inert: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the output, and so are accepted with any value."""
    only_as: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that aren't implemented, with the values of each that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in cls.inert
            and not _TRACING_FIELD.fullmatch(name)
            and value not in cls.only_as.get(name, ())
        }


class ModelBody(Wire):
    model: str


_Body = TypeVar("_Body", bound=Wire)


def by_type(default: str) -> Discriminator:
    """For a union whose `type` clients may leave out."""
    return Discriminator(lambda v: (v.get("type") or default) if isinstance(v, dict) else default)


def refusal(reason: str) -> PydanticCustomError:
    """For a validator to raise about a value that is well formed but cannot be honoured."""
    return PydanticCustomError("unsupported", "{reason}", {"reason": reason})


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_BODY:
            raise BodyTooLarge(f"The request body is above the limit of {_LARGEST_BODY} bytes.")
    return bytes(body)


def parse(body: bytes, shape: type[_Body], *, ignore_unknown: bool) -> _Body:
    try:
        given = msgspec.json.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise InvalidRequest("The request body is nested too deeply.") from error
    if not isinstance(given, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    try:
        return shape.model_validate(given, extra="ignore" if ignore_unknown else None)
    except ValidationError as error:
        raise _explain(error.errors(), given) from error


def _explain(faults: list[ErrorDetails], body: dict[str, Any]) -> InvalidRequest:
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
    if (isinstance(value, dict) and step in value) or (
        isinstance(value, list) and isinstance(step, int)
    ):
        for path, end in _readings(rest, value[step]):
            yield [step, *path], end
    if isinstance(step, str):
        yield from _readings(rest, value)


def _is_at(fault: ErrorDetails, value: Any) -> bool:
    given = fault["input"]
    if fault["type"] == "extra_forbidden":
        return isinstance(value, dict) and value.get(fault["loc"][-1]) is given
    if isinstance(given, dict) and isinstance(value, dict):  # A copy, without what was unset.
        return all(value.get(name) is item for name, item in given.items())
    return given is value
