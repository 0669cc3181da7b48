"""Reads the tools and the tool choice of a request."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_validator

from llmserve.api.openai.formats import to_json_text
from llmserve.api.parsing import OpenObject, RequestObject, unsupported
from llmserve.chat.tools import NO_PARAMETERS, Tool, ToolUse
from llmserve.protocol.errors import InvalidRequest

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]

# Other protocols give a function's schema these names.
_SCHEMA_FIELDS = ("input_schema", "inputSchema", "parametersJsonSchema", "schema")


class Function(OpenObject):
    # PHP writes an empty object as a list.
    no_op_values: ClassVar = {"parameters": ([],)}

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    _given: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        function = validate(given)
        fields = function.model_fields_set & Function.model_fields.keys()
        function._given = {name: value for name, value in given.items() if name in fields}
        return function

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        if name == "allowed_callers":  # Only the model can call a tool, never a program of its own.
            return not (isinstance(given[name], list) and "direct" in given[name])
        return name in _SCHEMA_FIELDS and not given.get("parameters")

    def read(self, where: str) -> Tool:
        parameters = to_json_text(self.parameters) if self.parameters else NO_PARAMETERS
        param = f"{where}.parameters"
        return Tool(self.name, self.description, parameters, self.strict, param, self._given)


class FunctionTyped(OpenObject):
    type: str = "function"

    @field_validator("type")
    @classmethod
    def _is_function(cls, given: str) -> str:
        if given != "function":
            raise unsupported("only tools of type 'function' can be called")
        return given


class ChatTool(FunctionTyped):
    function: Function

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        """Refuses a field that belongs in `function`, unless `function` has its own."""
        function = given.get("function")
        is_missing = isinstance(function, dict) and function.get(name) is None
        return is_missing and name in ("description", "parameters", "strict")


class Named(OpenObject):
    type: Literal["function"]
    function: Function

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [self.function.name]


class AllowedList(RequestObject):
    mode: Literal["auto", "required"]
    tools: list[Named]


class Allowed(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools]


ChatTools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS)]
ChatToolChoice = Mode | Annotated[Named | Allowed, Field(discriminator="type")]


def read_chat_tools(tools: Sequence[ChatTool]) -> list[Tool]:
    return [tool.function.read(f"tools[{index}].function") for index, tool in enumerate(tools)]


def tool_use(tools: Sequence[Tool], choice: Any, *, parallel: bool) -> ToolUse:
    """Resolves `choice`, which is a mode or an object whose `allowed` gives a mode and names."""
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        ((name, _),) = Counter(tool.name for tool in tools).most_common(1)
        raise InvalidRequest(f"'tools' has more than one function called '{name}'.", param="tools")
    mode, names = (choice, list(by_name)) if isinstance(choice, str) else choice.allowed
    if unknown := [name for name in names if name not in by_name]:
        message = f"'tool_choice' names '{unknown[0]}', which is not in 'tools'."
        raise InvalidRequest(message, param="tool_choice")
    if mode == "required" and not names:
        message = "'tool_choice' requires a call, but there are no tools."
        raise InvalidRequest(message, param="tool_choice")
    exactly_one = getattr(choice, "type", None) == "function"
    allowed = () if mode == "none" else tuple(by_name[name] for name in names)
    return ToolUse(allowed, required=mode == "required", parallel=parallel and not exactly_one)
