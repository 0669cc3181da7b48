"""Checking a client's JSON Schema, and checking output against the whole of it."""

from typing import Any

import jsonschema_rs
import msgspec

from llmserve.generation.errors import InvalidRequest, OutputRejected
from llmserve.generation.subschemas import (
    IN_PLACE,
    NESTED,
    Path,
    Schema,
    children,
    json_path,
    referent,
    walk,
)

LARGEST_SCHEMA = 2 * 2**20
_DEEPEST_SCHEMA = 100
_MOST_CHECKS_PER_VALUE = 10**7
_QUOTED_CHARACTERS = 300

_DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-04": "http://json-schema.org/draft-04/schema#",
}


class CheckedSchema:
    """A schema that is valid, self-contained, and within the limits. Else `InvalidRequest`."""

    def __init__(self, text: str, param: str) -> None:
        self.param = param
        self.schema = self._with_draft(self._parse(text))
        try:
            self._validator = jsonschema_rs.validator_for(
                self.schema, validate_formats=True, offline=True
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise self._invalid(*self._locate(error)) from error
        try:
            too_costly = _checks(self.schema, self.schema, {}) > _MOST_CHECKS_PER_VALUE
        except RecursionError:
            too_costly = True
        if too_costly:
            raise self._invalid((), "its references expand too far for output to be verified")

    def verify(self, text: str) -> None:
        try:
            self._validator.validate(msgspec.json.decode(text))
        except jsonschema_rs.ValidationError as error:
            keyword = error.schema_path[-1] if error.schema_path else "false"
            where = json_path(tuple(error.instance_path))
            reason = (
                f"breaks the schema's '{keyword}' at {where}: {error.message[:_QUOTED_CHARACTERS]}"
            )
            raise OutputRejected(f"The model's output {reason}", param=self.param) from error
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise OutputRejected(
                f"The model's output is not JSON: {error}", param=self.param
            ) from error

    def _parse(self, text: str) -> Schema:
        if len(text) > LARGEST_SCHEMA:
            raise self._invalid((), f"it is above the limit of {LARGEST_SCHEMA} characters")
        try:
            schema: Schema = msgspec.json.decode(text, type=dict)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise self._invalid((), f"it is not a JSON object: {error}") from error
        level: list[Any] = [schema]
        for _ in range(_DEEPEST_SCHEMA):
            inner = (each.values() if isinstance(each, dict) else each for each in level)
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if level:
            raise self._invalid((), f"it is nested more than {_DEEPEST_SCHEMA} deep")
        return schema

    @staticmethod
    def _with_draft(schema: Schema) -> Schema:
        """The draft that it names; else the newest that it is valid in, as most name none."""
        named = [uri for name, uri in _DRAFTS.items() if name in str(schema.get("$schema"))]
        candidates = [schema | {"$schema": uri} for uri in named or _DRAFTS.values()]
        return next(filter(_is_valid_schema, candidates), candidates[0])

    def _locate(self, error: Exception) -> tuple[Path, str]:
        reason: str = getattr(error, "message", str(error))
        if path := getattr(error, "instance_path", None):
            return tuple(path), reason
        for path, node in walk(self.schema, unused=True):
            if isinstance(reference := node.get("$ref"), str) and not referent(self.schema, node):
                why = "it points at nothing in this schema, and nothing is ever fetched"
                return (*path, "$ref"), f"cannot resolve {reference[:_QUOTED_CHARACTERS]!r}: {why}"
        return (), reason

    def _invalid(self, path: Path, reason: str) -> InvalidRequest:
        where = f"in '{self.param}' at {json_path(path)}"
        return InvalidRequest(
            f"Invalid schema {where}: {reason[: 2 * _QUOTED_CHARACTERS]}", param=self.param
        )


def _is_valid_schema(schema: Schema) -> bool:
    try:
        return jsonschema_rs.meta.is_valid(schema)
    except (ValueError, jsonschema_rs.ReferencingError):
        return False


def _checks(root: Schema, node: Schema, known: dict[int, int]) -> int:
    """How many subschemas one value might be checked against. A few references can double it."""
    if id(node) not in known:
        known[id(node)] = 1  # Recursion counts once.
        here = [*children(node, IN_PLACE), *filter(None, [referent(root, node)])]
        below = [_checks(root, child, known) for _, child in children(node, NESTED)]
        known[id(node)] += sum(_checks(root, child, known) for _, child in here) + max(
            below, default=0
        )
    return known[id(node)]
