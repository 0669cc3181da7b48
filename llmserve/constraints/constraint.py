"""Compiles an output format into a grammar rule for decoding and a check of the finished text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from llmserve.constraints import grammar
from llmserve.constraints.schema import MAX_SCHEMA_LENGTH, CheckedSchema
from llmserve.constraints.schema_grammar import schema_rule
from llmserve.constraints.subschemas import Schema
from llmserve.constraints.value_schema import ValueSchema
from llmserve.protocol.errors import InvalidRequest, OutputRejected
from llmserve.tokenization.vocabulary import Vocabulary

ANY_OBJECT = '{"type": "object"}'

# With one of these keywords, an object may need properties that it does not list.
_OPENS_AN_OBJECT = (
    *("additionalProperties", "patternProperties", "minProperties", "$ref"),
    *("allOf", "anyOf", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"),
)


@dataclass(frozen=True)
class OutputFormat:
    """Describes the format that a request sets for a reply's text or a tool's arguments."""

    kind: Literal["json", "arguments", "regex", "choice", "grammar"]
    """`arguments` means the JSON object that a tool is called with."""
    source: str
    """A schema or a list of choices is JSON text, so that compiled formats can be cached."""
    param: str
    strict: bool = False
    description: str | None = None

    def render_instructions(self) -> str:
        about = f"{self.description}\n" if self.description else ""
        return f"{about}Give your answer as JSON that follows this schema:\n{self.source}"


@dataclass(frozen=True, eq=False)
class Constraint:
    rule: str
    """This is the right-hand side of a Lark rule. It may accept more than `verify` does."""
    verify: Callable[[str], None]
    """Raises `OutputRejected` if the finished text breaks the constraint."""
    requested: OutputFormat
    schema: Schema | None = None
    """For JSON output, this is the part of the schema that `rule` enforces."""

    @cached_property
    def values(self) -> ValueSchema:
        return ValueSchema.of(self.schema or {})


def compile_constraint(requested: OutputFormat, vocabulary: Vocabulary) -> Constraint:
    if requested.kind == "arguments":
        return _arguments(requested, vocabulary)
    if requested.kind == "json":
        return _json(CheckedSchema(requested.source, requested.param), requested, vocabulary)
    return _pattern(requested, vocabulary)


def _json(checked: CheckedSchema, requested: OutputFormat, vocabulary: Vocabulary) -> Constraint:
    rule, schema = schema_rule(checked, vocabulary, strict=requested.strict)
    return Constraint(rule, checked.verify, requested, schema)


def _arguments(tool: OutputFormat, vocabulary: Vocabulary) -> Constraint:
    checked = CheckedSchema(tool.source, tool.param)
    schema = checked.schema
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise InvalidRequest(f"'{tool.param}' must describe an object.", param=tool.param)
    # These edits affect only the grammar. A function has no use for arguments that it did not name.
    schema["type"] = "object"
    if (named := schema.get("properties")) is not None:
        required = set(schema.get("required", ()))
        if schema.keys().isdisjoint(_OPENS_AN_OBJECT):
            schema["additionalProperties"] = not named.keys() >= required
        # The grammar fixes the order of properties. Models start with the required ones, which
        # would rule out any optional one that was listed earlier.
        schema["properties"] = dict(sorted(named.items(), key=lambda item: item[0] not in required))
    return _json(checked, tool, vocabulary)


def _pattern(requested: OutputFormat, vocabulary: Vocabulary) -> Constraint:
    try:
        if len(requested.source) > MAX_SCHEMA_LENGTH:
            raise ValueError(f"it is above the limit of {MAX_SCHEMA_LENGTH} characters")
        lark = grammar.compile_grammar(requested.kind, requested.source, vocabulary)
    except ValueError as error:
        raise InvalidRequest(
            f"Invalid '{requested.param}': {error}", param=requested.param
        ) from error

    def verify(text: str) -> None:
        if not grammar.matches(lark, text, vocabulary):
            message = f"The model's output does not match '{requested.param}'."
            raise OutputRejected(message, param=requested.param)

    return Constraint(f"%lark {{\n{lark}\n}}", verify, requested)
