"""Reading a request body into a wire type, with errors that name the field."""

import re
from dataclasses import dataclass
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
from pydantic_core import PydanticCustomError

from llmserve.api.body import check_structure
from llmserve.api.validation_errors import explain
from llmserve.protocol.errors import InvalidRequest

_MOST_FAULTS_TO_EXPLAIN = 10_000
# What clients and gateways add to follow a request.
_TRACING_FIELD = re.compile(
    r"(x[-_]|litellm_)[\w-]+|(request|trace|span|session|correlation)_id|trace(parent|state)"
    r"|client_metadata"
)

# JSON has one kind of number, and some clients write every one with a fraction.
Integer = Annotated[
    int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
]


@dataclass(frozen=True)
class BodyOptions:
    """The operator's choices about request bodies."""

    ignore_unknown_fields: bool = False
    max_body_bytes: int = 64 * 2**20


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


def parse(body: bytes, shape: type[_Body], *, ignore_unknown: bool) -> _Body:
    check_structure(body)
    try:
        given = msgspec.json.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}") from error
    if not isinstance(given, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    try:
        return shape.model_validate(given, extra="ignore" if ignore_unknown else None)
    except ValidationError as error:
        if (count := error.error_count()) > _MOST_FAULTS_TO_EXPLAIN:
            raise InvalidRequest(f"The request body has {count} faults.") from error
        raise explain(error.errors(), given) from error
