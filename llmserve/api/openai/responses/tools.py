"""Reads the tools and the tool choice of a request to /v1/responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from llmserve.api.openai.responses.items import flat_name
from llmserve.api.openai.tools import (
    MAX_TOOLS,
    AnyText,
    BaseCustom,
    Function,
    FunctionTyped,
    Grammar,
    Mode,
    ToolName,
    function_or_custom,
)
from llmserve.api.parsing import OpenObject, RequestObject
from llmserve.chat.tools import Tool


class FunctionTool(Function, FunctionTyped):
    """On this route, a function's fields are on the tool itself."""


class GrammarFormat(Grammar):
    type: Literal["grammar"]


class CustomTool(BaseCustom):
    type: Literal["custom"]
    format: Annotated[AnyText | GrammarFormat, Field(discriminator="type")] = AnyText()

    def read(self, where: str) -> Tool:
        grammar = self.format if isinstance(self.format, GrammarFormat) else None
        return self._tool(grammar, f"{where}.format")


_Callable = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")],
    Discriminator(function_or_custom),
]


class Namespace(OpenObject):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[_Callable], Field(max_length=MAX_TOOLS)]


class OptionalHostedTool(RequestObject):
    """This tool is accepted and hidden from the model, because Codex always lists one."""

    @model_validator(mode="before")
    @classmethod
    def _discard(cls, given: Any) -> Any:
        return {}


def _kind(given: Any) -> str:
    kind = str(given.get("type")) if isinstance(given, dict) else ""
    if kind.startswith(("web_search", "image_generation")):
        return "hosted"
    return "namespace" if kind == "namespace" else "callable"


ResponsesTool = Annotated[
    Annotated[_Callable, Tag("callable")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[OptionalHostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class Named(FunctionTyped):
    name: str
    namespace: str | None = None

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [flat_name(self.name, self.namespace)]


class NamedCustom(OpenObject):
    type: Literal["custom"]
    name: str
    namespace: str | None = None

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [flat_name(self.name, self.namespace)]


_Named = Annotated[
    Annotated[Named, Tag("function")] | Annotated[NamedCustom, Tag("custom")],
    Discriminator(function_or_custom),
]


class Allowed(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Named]

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return self.mode, [flat_name(tool.name, tool.namespace) for tool in self.tools]


ResponsesToolChoice = Mode | _Named | Allowed


def flattened(tools: Sequence[ResponsesTool]) -> Iterator[tuple[Tool, dict[str, str]]]:
    """Yields each tool with the fields that a call to it starts with."""
    for index, tool in enumerate(tools):
        if isinstance(tool, FunctionTool | CustomTool):
            yield tool.read(f"tools[{index}]"), _call_fields(tool)
        elif isinstance(tool, Namespace):
            for inner, member in enumerate(tool.tools):
                function = member.read(f"tools[{index}].tools[{inner}]")
                flat = replace(
                    function,
                    name=flat_name(function.name, tool.name),
                    description=" ".join(filter(None, [tool.description, function.description])),
                    given={},
                )
                yield flat, _call_fields(member) | {"namespace": tool.name}


def _call_fields(tool: FunctionTool | CustomTool) -> dict[str, str]:
    if isinstance(tool, CustomTool):
        return {"type": "custom_tool_call", "name": tool.name, "input": ""}
    return {"type": "function_call", "name": tool.name, "arguments": ""}
