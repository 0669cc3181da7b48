"""Reads the fields that constrain a reply's text: OpenAI's, vLLM's, and vLLM's retired ones."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import Field

from llmserve.api.parsing import ModelBody, RequestObject
from llmserve.constraints.constraint import ANY_OBJECT, OutputFormat
from llmserve.protocol.errors import InvalidRequest

_Schema = dict[str, Any] | str
_Choices = Annotated[list[str], Field(min_length=1)]


class TextFormat(RequestObject):
    type: Literal["text"]

    def read(self, param: str) -> None:
        return None


class JsonObjectFormat(RequestObject):
    type: Literal["json_object"]

    def read(self, param: str) -> OutputFormat:
        return OutputFormat("json", ANY_OBJECT, param)


class JsonSchema(RequestObject):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False

    def read(self, param: str) -> OutputFormat:
        schema = to_json_text(self.schema_)
        return OutputFormat("json", schema, param, self.strict, self.description)


class JsonSchemaFormat(RequestObject):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    def read(self, param: str) -> OutputFormat:
        return self.json_schema.read(param)


class StructuredOutputs(RequestObject):
    # The grammar always allows a bounded amount of whitespace.
    no_op_values: ClassVar = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: _Schema | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class ConstrainedBody(ModelBody):
    response_format: (
        Annotated[TextFormat | JsonObjectFormat | JsonSchemaFormat, Field(discriminator="type")]
        | None
    ) = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def format(self) -> OutputFormat | None:
        first, *others = *self._formats(), None
        # A client that serves several servers sends one constraint under each of its names.
        second = next((f for f in others if f and first and not _is_same(f, first)), None)
        if first and second:
            message = f"'{first.param}' and '{second.param}' cannot both be enforced. Set only one."
            raise InvalidRequest(message, param=second.param)
        return first

    def _formats(self) -> Iterator[OutputFormat]:
        if self.response_format and (requested := self.response_format.read("response_format")):
            yield requested
        current = self.structured_outputs or StructuredOutputs()
        if current.json_object:
            yield OutputFormat("json", ANY_OBJECT, "structured_outputs.json_object")
        for kind in ("json", "regex", "choice", "grammar"):
            aliases = {
                f"structured_outputs.{kind}": getattr(current, kind.replace("json", "json_")),
                f"guided_{kind}": getattr(self, f"guided_{kind}"),
            }
            for param, given in aliases.items():
                if given is not None:
                    source = given if isinstance(given, str) else to_json_text(given)
                    yield OutputFormat(kind, source, param)


def _is_same(one: OutputFormat, other: OutputFormat) -> bool:
    return (one.kind, one.source) == (other.kind, other.source)


def to_json_text(value: Any) -> str:
    # This spaces the text as `json.dumps` does, and holds the GIL for a fraction of the time.
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
