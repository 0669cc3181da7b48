"""Parses a JSON request body into its pydantic type, with errors that name the field."""

import asyncio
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
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.surrogates import without_lone_surrogates

_MAX_ERRORS_TO_EXPLAIN = 10_000
# Up to this size, JSON takes about a millisecond, and a thread would cost more than it saves.
_MAX_INLINE_JSON_BYTES = 64 * 2**10
# These carry a part of the conversation, in some API. A reply without that part would answer
# another question, so where one is not implemented it is refused, even if unknown fields are not.
_CONVERSATION_FIELDS = (
    *("previous_response_id", "previous_input_messages", "conversation", "chat_history", "history"),
    *("messages", "input", "contents", "instructions", "system", "system_prompt", "documents"),
    *("prompt", "prompt_embeds", "suffix", "images", "multi_modal_data"),
)
# These do the same inside a message, a part or a call, if its class refuses them.
_CONTENT_FIELDS = frozenset(
    {"audio", "images", "file_id", "parts", "text", "tool_calls", "function_call", "args", "input"}
)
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
        kept = {
            name: value
            for name, value in data.items()
            if (value is not None if name in known else value and cls.refuses(name, data))
            and value not in cls.no_op_values.get(name, ())
        }
        if not kept.keys() <= known and (lost := (kept.keys() - known) & _CONTENT_FIELDS):
            raise PydanticCustomError("content_forbidden", "{field}", {"field": min(lost)})
        return kept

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
_Result = TypeVar("_Result")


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
        data = decode_json(body)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise InvalidRequest("The request body must be a JSON object.")
    if default_model and data.get("model") is None:
        data["model"] = default_model()
    if ignore_unknown and issubclass(body_type, ModelBody):
        _refuse_lost_conversation(data, body_type)
    try:
        return body_type.model_validate(
            data, extra="ignore" if ignore_unknown else None, context=media
        )
    except ValidationError as error:
        if (count := error.error_count()) > _MAX_ERRORS_TO_EXPLAIN:
            raise InvalidRequest(f"The request body has {count} validation errors.") from error
        raise explain(error.errors(), data) from error


async def off_loop_if_large(json_bytes: int, work: Callable[[], _Result]) -> _Result:
    """Does work on this much JSON, in a thread if it would hold up the event loop."""
    return work() if json_bytes <= _MAX_INLINE_JSON_BYTES else await asyncio.to_thread(work)


def _refuse_lost_conversation(data: dict[str, Any], body_type: type[ModelBody]) -> None:
    for name in _CONVERSATION_FIELDS:
        if data.get(name) and name not in _field_names(body_type):
            raise Unsupported(name, "it carries a part of the conversation, so it is never ignored")


def decode_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(without_lone_surrogates(body))
