"""Compiles an output format into a grammar rule for decoding and a check of the finished text."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from llmserve.constraints import grammar
from llmserve.constraints.custom_input import PARAMETERS
from llmserve.constraints.grammar import Tokens
from llmserve.constraints.input_grammar import InputGrammar, with_trailing_ignored
from llmserve.constraints.mending import usable_schema
from llmserve.constraints.schema import MAX_SCHEMA_LENGTH, CheckedSchema
from llmserve.constraints.schema_grammar import schema_rule
from llmserve.constraints.subschemas import Schema
from llmserve.constraints.value_schema import ValueSchema
from llmserve.constraints.verifier import Verifier
from llmserve.protocol.errors import InvalidRequest, Unsupported

ANY_OBJECT = '{"type": "object"}'

InputSyntax = Literal["text", "lark", "regex"]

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
    input_syntax: InputSyntax | None = None
    """The arguments are a custom tool's. Unless this is `text`, `source` is its input's grammar."""

    def render_instructions(self) -> str:
        about = f"{self.description}\n" if self.description else ""
        return f"{about}Give your answer as JSON that follows this schema:\n{self.source}"


@dataclass(frozen=True, eq=False)
class Constraint:
    rule: str
    """This is the right-hand side of a Lark rule. It may accept more than the verifier does."""
    verifier: Verifier
    requested: OutputFormat
    schema: Schema | None = None
    """For JSON output, this is the part of the schema that `rule` enforces."""
    input: InputGrammar | None = None
    """A custom tool's input must match this, which `rule` and `schema` leave out."""

    @cached_property
    def values(self) -> ValueSchema:
        return ValueSchema.of(self.schema or {})


def compile_constraint(requested: OutputFormat, vocabulary: Tokens) -> Constraint:
    if requested.input_syntax:
        return _custom_arguments(requested, vocabulary)
    if requested.kind == "arguments":
        return _tolerant_arguments(requested, vocabulary)
    if requested.kind == "json":
        return _json(CheckedSchema(requested.source, requested.param), requested, vocabulary)
    return _pattern(requested, vocabulary)


def _json(checked: CheckedSchema, requested: OutputFormat, vocabulary: Tokens) -> Constraint:
    rule, schema = schema_rule(checked, vocabulary, strict=requested.strict)
    return Constraint(rule, Verifier("json", requested.source, requested.param), requested, schema)


def _tolerant_arguments(tool: OutputFormat, vocabulary: Tokens) -> Constraint:
    """Mends a faulty schema unless it is strict, since clients pass on other people's tools."""
    try:
        return _arguments(tool, vocabulary)
    except InvalidRequest:
        if tool.strict or len(tool.source) > MAX_SCHEMA_LENGTH:
            raise

    def is_usable(source: str) -> bool:
        try:
            _arguments(replace(tool, source=source), vocabulary)
        except InvalidRequest:
            return False
        return True

    return _arguments(replace(tool, source=usable_schema(tool.source, is_usable)), vocabulary)


def _arguments(tool: OutputFormat, vocabulary: Tokens) -> Constraint:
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


def _custom_arguments(tool: OutputFormat, vocabulary: Tokens) -> Constraint:
    any_input = _arguments(replace(tool, source=PARAMETERS), vocabulary)
    if tool.input_syntax == "text":
        return replace(any_input, verifier=Verifier("input", "", tool.param))
    lark = _compiled(str(tool.input_syntax), tool, vocabulary).removesuffix(grammar.NO_FORCING)
    try:
        rewritten = InputGrammar.of(lark)
    except ValueError as error:
        raise Unsupported(tool.param, str(error)) from error
    except RecursionError as error:
        raise Unsupported(tool.param, "its terminals nest too deeply") from error
    verifier = Verifier("input", with_trailing_ignored(lark) + grammar.NO_FORCING, tool.param)
    return replace(any_input, verifier=verifier, requested=tool, input=rewritten)


def _compiled(kind: str, requested: OutputFormat, vocabulary: Tokens) -> str:
    try:
        if len(requested.source) > MAX_SCHEMA_LENGTH:
            raise ValueError(f"it is above the limit of {MAX_SCHEMA_LENGTH} characters")
        return grammar.compile_grammar(kind, requested.source, vocabulary)
    except ValueError as error:
        raise InvalidRequest(
            f"Invalid '{requested.param}': {error}", param=requested.param
        ) from error


def _pattern(requested: OutputFormat, vocabulary: Tokens) -> Constraint:
    lark = _compiled(requested.kind, requested, vocabulary)
    verifier = Verifier("grammar", lark, requested.param)
    if requested.kind == "choice":
        verifier = Verifier("choice", requested.source, requested.param)
    return Constraint(f"%lark {{\n{lark}\n}}", verifier, requested)
