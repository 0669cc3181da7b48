"""Reads the tools and the tool choice of a request to /v1/messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from llmserve.api.openai.formats import to_json_text
from llmserve.api.openai.tools import MAX_TOOLS, Mode, ToolName, tool_use
from llmserve.api.parsing import OpenObject, RequestObject, unsupported
from llmserve.chat.tools import NO_PARAMETERS, Tool, ToolUse
from llmserve.protocol.errors import InvalidRequest


class ClientTool(OpenObject):
    type: str = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    @field_validator("type")
    @classmethod
    def _is_custom(cls, given: str) -> str:
        if given != "custom":
            raise unsupported("only a tool that the client defines by a schema can be called")
        return given

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        # Only the model can call a tool, never a program of its own.
        callers = given[name]
        return name == "allowed_callers" and not (isinstance(callers, list) and "direct" in callers)

    def read(self, where: str) -> Tool:
        examples = (f"Example input: {to_json_text(example)}" for example in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples]))
        schema = to_json_text(self.input_schema) if self.input_schema else NO_PARAMETERS
        return Tool(self.name, description, schema, self.strict, f"{where}.input_schema")


class AnyTool(RequestObject):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedTool(RequestObject):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [self.name]


ToolChoice = Annotated[AnyTool | NamedTool, Field(discriminator="type")]


class ToolSet:
    """Follows which tools may be called, as a conversation loads, adds and removes them.

    A tool that comes later is described where it comes, so the start of the prompt never changes.
    """

    def __init__(self, given: Sequence[ClientTool]) -> None:
        tools = [tool.read(f"tools[{index}]") for index, tool in enumerate(given)]
        self._initial = [tool for tool, g in zip(tools, given, strict=True) if not g.defer_loading]
        if tools and not self._initial:
            raise InvalidRequest("At least one of 'tools' must not be deferred.", param="tools")
        self._known = {tool.name: tool for tool in tool_use(tools, "auto", parallel=True).allowed}
        self._callable = {tool.name: tool for tool in self._initial}
        self._described = set(self._callable)

    def load(self, name: str) -> str:
        """Makes a tool callable, and returns the text that tells the model so."""
        if not (tool := self._known.get(name)):
            message = f"'messages' refers to the tool {name!r}, which is not in 'tools'."
            raise InvalidRequest(message, param="messages")
        self._callable[name] = tool
        if name in self._described:
            return f"The tool {name} can be called."
        self._described.add(name)
        return f"This tool can now be called: {to_json_text(tool.summary)}"

    def define(self, tool: Tool) -> str:
        self._known[tool.name] = tool
        if len(self._known) > MAX_TOOLS:
            message = f"With those in 'messages', there are more than {MAX_TOOLS} tools."
            raise InvalidRequest(message, param="messages")
        self._described.discard(tool.name)
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        self._callable.pop(name, None)
        return f"The tool {name} can no longer be called."

    @property
    def listed(self) -> list[Tool]:
        """Returns the tools that start the prompt, from which a model learns to write a call."""
        return self._initial or list(self._callable.values())

    def use(self, choice: AnyTool | NamedTool) -> ToolUse:
        tools, parallel = list(self._callable.values()), not choice.disable_parallel_tool_use
        if isinstance(choice, AnyTool):
            mode = "required" if choice.type == "any" else choice.type
            return tool_use(tools, mode, parallel=parallel)
        if choice.name in self._known and choice.name not in self._callable:
            message = f"'tool_choice' names {choice.name!r}, which is deferred or removed."
            raise InvalidRequest(message, param="tool_choice")
        return tool_use(tools, choice, parallel=parallel)
