"""Reads the tools and the tool choice of a request to /v1/responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from llmserve.api.openai.responses.items import flat_name
from llmserve.api.openai.tools import MAX_TOOLS, Function, FunctionTyped, Mode, ToolName
from llmserve.api.parsing import OpenObject, RequestObject
from llmserve.chat.tools import Tool


class FunctionTool(Function, FunctionTyped):
    """On this route, a function's fields are on the tool itself."""


class Namespace(OpenObject):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)]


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
    Annotated[FunctionTool, Tag("callable")]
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


class Allowed(RequestObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Named]

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return self.mode, [flat_name(tool.name, tool.namespace) for tool in self.tools]


ResponsesToolChoice = Mode | Named | Allowed


def flattened(tools: Sequence[ResponsesTool]) -> Iterator[tuple[Tool, dict[str, str]]]:
    """Yields each function with the fields that name it in a call."""
    for index, tool in enumerate(tools):
        if isinstance(tool, FunctionTool):
            yield tool.read(f"tools[{index}]"), {"name": tool.name}
        elif isinstance(tool, Namespace):
            for inner, function in enumerate(tool.tools):
                flat = replace(
                    function.read(f"tools[{index}].tools[{inner}]"),
                    name=flat_name(function.name, tool.name),
                    description=" ".join(filter(None, [tool.description, function.description])),
                    given={},
                )
                yield flat, {"name": function.name, "namespace": tool.name}
