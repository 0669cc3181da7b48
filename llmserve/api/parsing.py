"""Parses a JSON request body into its pydantic type, with errors that name the field."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, model_validator
from pydantic_core import PydanticCustomError, ValidationError

from llmserve.api.body import check_structure
from llmserve.api.media import Media
from llmserve.api.validation_errors import explain
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.surrogates import without_lone_surrogates

_MAX_ERRORS_TO_EXPLAIN = 10_000
# Clients and gateways add these fields to trace a request.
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
    ignore_unknown_fields: bool = False
    max_body_bytes: int = 64 * 2**20
    allowed_media_domains: Collection[str] = ()


class RequestObject(BaseModel):
    """Validates a JSON object in a request. `null` means unset, and unknown fields are refused."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    """These fields cannot change the output, so any value is accepted."""
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """These fields are not implemented, and are accepted only with values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None
            and name not in cls.ignored_fields
            and not _TRACING_FIELD.fullmatch(name)
            and value not in cls.no_op_values.get(name, ())
        }


class OpenObject(RequestObject):
    """Validates a message, part, call or tool, on which clients keep notes under any name."""

    unimplemented_fields: ClassVar[frozenset[str]] = frozenset()
    """These fields would change the output, so they are refused unless they are empty or false."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        return {
            name: value
            for name, value in data.items()
            if (value is not None if name in known else value and cls.refuses(name, data))
            and value not in cls.no_op_values.get(name, ())
        }

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        """Returns whether ignoring this unknown field of `given` would change the output."""
        return name in cls.unimplemented_fields


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class ModelBody(RequestObject):
    model: str


_Body = TypeVar("_Body", bound=RequestObject)


def by_type(default: str) -> Discriminator:
    """Discriminates a union by its `type` field, which clients may leave out."""
    return Discriminator(lambda v: (v.get("type") or default) if isinstance(v, dict) else default)


def unsupported(reason: str) -> PydanticCustomError:
    """Returns the error that a validator raises for a valid value that cannot be honoured."""
    return PydanticCustomError("unsupported", "{reason}", {"reason": reason})


def parse(
    body: bytes,
    body_type: type[_Body],
    *,
    ignore_unknown: bool,
    default_model: Callable[[], str | None] | None = None,
    media: Media | None = None,
) -> _Body:
    check_structure(body)
    try:
        data = _decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    if default_model and data.get("model") is None:
        data["model"] = default_model()
    try:
        return body_type.model_validate(
            data, extra="ignore" if ignore_unknown else None, context=media
        )
    except ValidationError as error:
        if (count := error.error_count()) > _MAX_ERRORS_TO_EXPLAIN:
            raise InvalidRequest(f"The request body has {count} validation errors.") from error
        raise explain(error.errors(), data) from error


def _decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(without_lone_surrogates(body))
