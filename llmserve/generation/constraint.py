"""A JSON Schema as two things: a grammar for decoding, and a check of the finished output."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from llmserve.generation.errors import InvalidRequest, OutputRejected
from llmserve.generation.grammar import fault_in, json_rule
from llmserve.generation.vocabulary import Vocabulary


@dataclass(frozen=True)
class JsonFormat:
    schema: str
    """As JSON text, so that compiled formats can be cached."""
    param: str


@dataclass(frozen=True)
class Constraint:
    grammar: str
    verify: Callable[[str], None]


def compile_constraint(wanted: JsonFormat, vocabulary: Vocabulary) -> Constraint:
    schema = json.loads(wanted.schema)
    try:
        validator = jsonschema_rs.validator_for(schema, retriever=_never_fetch)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        reason = getattr(error, "message", error)
        raise InvalidRequest(f"Invalid schema: {reason}", param=wanted.param) from error
    grammar = f"start: {json_rule(schema)}"
    if fault := fault_in(grammar, vocabulary):
        raise InvalidRequest(f"This schema cannot be enforced: {fault}", param=wanted.param)

    def verify(text: str) -> None:
        try:
            validator.validate(json.loads(text))
        except ValueError as error:
            reason = getattr(error, "message", error)
            message = f"The model's output does not satisfy the schema: {reason}"
            raise OutputRejected(message, param=wanted.param) from error

    return Constraint(grammar, verify)


def _never_fetch(uri: str) -> Any:
    raise ValueError("references outside the schema are not fetched")
