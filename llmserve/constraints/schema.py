"""Validates a client's JSON Schema, and verifies output against the whole schema."""

import math
import re
from itertools import chain
from typing import Any

import jsonschema_rs
import msgspec

from llmserve.constraints.subschemas import (
    IN_PLACE,
    NESTED,
    Path,
    Schema,
    children,
    json_path,
    resolve_ref,
    walk,
)
from llmserve.protocol.errors import InvalidRequest, OutputRejected
from llmserve.protocol.surrogates import without_lone_surrogates

MAX_SCHEMA_LENGTH = 2 * 2**20
_MAX_DEPTH = 100
_MAX_CHECKS_PER_VALUE = 10**7
_MAX_CHECKS_TO_EXPLAIN = 5000
_MAX_QUOTED_CHARS = 300
# JavaScript reads `[\w-.]` as having a plain dash. Rust's regexes need it escaped.
_DASH_AFTER_CLASS = re.compile(r"((?<!\\)\\[dsw])-")

_DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-04": "http://json-schema.org/draft-04/schema#",
}


class CheckedSchema:
    """Raises `InvalidRequest` unless the schema is valid, self-contained and within the limits."""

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
            too_costly = _checks(self.schema, self.schema, math.inf, {}) > _MAX_CHECKS_PER_VALUE
        except RecursionError:
            too_costly = True
        if too_costly:
            raise self._invalid((), "its references expand too far for output to be verified")

    def accepts(self, text: str) -> bool:
        try:
            return self._validator.is_valid(msgspec.json.decode(text))
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return False

    def verify(self, text: str) -> None:
        try:
            value = msgspec.json.decode(text)
            if self._validator.is_valid(value):
                return
            reason = self._explain(value)
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            reason = f"cannot be read as JSON: {error}"
        raise OutputRejected(f"The model's output {reason}", param=self.param)

    def _explain(self, value: Any) -> str:
        # Explaining visits every branch of every union, which in a recursive one is exponential.
        if _checks(self.schema, self.schema, _depth(value), {}) > _MAX_CHECKS_TO_EXPLAIN:
            return "breaks the schema inside an 'anyOf' or 'oneOf', too deep to say where."
        error = next(self._validator.iter_errors(value))
        keyword = error.schema_path[-1] if error.schema_path else "false"
        where = json_path(tuple(error.instance_path))
        return f"breaks the schema's '{keyword}' at {where}: {error.message[:_MAX_QUOTED_CHARS]}"

    def _parse(self, text: str) -> Schema:
        if len(text) > MAX_SCHEMA_LENGTH:
            raise self._invalid((), f"it is above the limit of {MAX_SCHEMA_LENGTH} characters")
        try:
            schema: Schema = msgspec.json.decode(without_lone_surrogates(text.encode()), type=dict)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise self._invalid((), f"it is not a JSON object: {error}") from error
        if _depth(schema) > _MAX_DEPTH:
            raise self._invalid((), f"it is nested more than {_MAX_DEPTH} levels deep")
        for _, node in walk(schema, unused=True):
            if isinstance(pattern := node.get("pattern"), str):
                node["pattern"] = portable_pattern(pattern)
        return schema

    @staticmethod
    def _with_draft(schema: Schema) -> Schema:
        """Sets `$schema` to the draft that it names, or else the newest in which it is valid."""
        named = [uri for name, uri in _DRAFTS.items() if name in str(schema.get("$schema"))]
        candidates = [schema | {"$schema": uri} for uri in named or _DRAFTS.values()]
        return next(filter(is_valid_schema, candidates), candidates[0])

    def _locate(self, error: Exception) -> tuple[Path, str]:
        reason: str = getattr(error, "message", str(error))
        if path := getattr(error, "instance_path", None):
            return tuple(path), reason
        for path, node in walk(self.schema, unused=True):
            if isinstance(ref := node.get("$ref"), str) and not resolve_ref(self.schema, node):
                why = "it is not in this schema, and remote references are not fetched"
                return (*path, "$ref"), f"cannot resolve {ref[:_MAX_QUOTED_CHARS]!r}: {why}"
        return (), reason

    def _invalid(self, path: Path, reason: str) -> InvalidRequest:
        message = f"Invalid schema in '{self.param}' at {json_path(path)}"
        return InvalidRequest(f"{message}: {reason[: 2 * _MAX_QUOTED_CHARS]}", param=self.param)


def portable_pattern(pattern: str) -> str:
    """Returns a JavaScript pattern in a form that Rust's regexes read in the same way."""
    return _DASH_AFTER_CLASS.sub(r"\1\\-", pattern)


def is_valid_schema(schema: Schema) -> bool:
    try:
        return jsonschema_rs.meta.is_valid(schema)
    except (ValueError, jsonschema_rs.ReferencingError):
        return False


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = list(chain.from_iterable(members))
    return depth


def _checks(root: Schema, node: Schema, depth: float, cache: dict[tuple[int, float], int]) -> int:
    """Returns how many subschemas a value `depth` levels down might be checked against.

    Each level of references can double the count. At infinite depth, recursion counts once.
    """
    key = id(node), depth
    if key not in cache:
        cache[key] = 1
        here = [*children(node, IN_PLACE), *filter(None, [resolve_ref(root, node)])]
        below = children(node, NESTED) if depth else ()
        cache[key] += sum(_checks(root, child, depth, cache) for _, child in here) + max(
            (_checks(root, child, depth - 1, cache) for _, child in below), default=0
        )
    return cache[key]
