"""Reads the tools and the tool choice of a request."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    field_validator,
    model_validator,
)

from llmserve.api.openai.formats import to_json_text
from llmserve.api.parsing import OpenObject, RequestObject, unsupported
from llmserve.chat.tools import NO_PARAMETERS, Tool, ToolUse
from llmserve.protocol.errors import InvalidRequest

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]

# Other protocols give a function's schema these names.
_SCHEMA_FIELDS = ("input_schema", "inputSchema", "parametersJsonSchema", "schema")


class BaseTool(OpenObject):
    name: ToolName
    description: str | None = None

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        if name == "allowed_callers":  # Only the model can call a tool, never a program of its own.
            return not (isinstance(given[name], list) and "direct" in given[name])
        return super().refuses(name, given)


class Function(BaseTool):
    # PHP writes an empty object as a list.
    no_op_values: ClassVar = {"parameters": ([],)}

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
        is_schema = name in _SCHEMA_FIELDS and not given.get("parameters")
        return is_schema or super().refuses(name, given)

    def read(self, where: str) -> Tool:
        parameters = to_json_text(self.parameters) if self.parameters else NO_PARAMETERS
        param = f"{where}.parameters"
        return Tool(self.name, self.description, parameters, self.strict, param, self._given)


class AnyText(RequestObject):
    type: Literal["text"] = "text"


class Grammar(RequestObject):
    syntax: Literal["lark", "regex"]
    definition: str


class GrammarFormat(RequestObject):
    type: Literal["grammar"]
    grammar: Grammar


class BaseCustom(BaseTool):
    unimplemented_fields: ClassVar = frozenset({"parameters", "grammar", *_SCHEMA_FIELDS})

    def _tool(self, grammar: Grammar | None, param: str) -> Tool:
        if not grammar:
            return Tool.for_text(self.name, self.description, "text", "", param)
        return Tool.for_text(self.name, self.description, grammar.syntax, grammar.definition, param)


class Custom(BaseCustom):
    format: Annotated[AnyText | GrammarFormat, Field(discriminator="type")] = AnyText()

    def read(self, where: str) -> Tool:
        grammar = self.format.grammar if isinstance(self.format, GrammarFormat) else None
        return self._tool(grammar, f"{where}.format")


class FunctionTyped(OpenObject):
    type: str = "function"

    @field_validator("type")
    @classmethod
    def _is_function(cls, given: str) -> str:
        if given != "function":
            raise unsupported("only tools of type 'function' or 'custom' can be called")
        return given


class FunctionTool(FunctionTyped):
    function: Function

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        """Refuses a field that belongs in `function`, unless `function` has its own."""
        function = given.get("function")
        is_missing = isinstance(function, dict) and function.get(name) is None
        return is_missing and name in ("description", "parameters", "strict")

    def read(self, where: str) -> Tool:
        return self.function.read(f"{where}.function")


class CustomTool(OpenObject):
    unimplemented_fields: ClassVar = frozenset({"description", "format"})

    type: Literal["custom"]
    custom: Custom

    def read(self, where: str) -> Tool:
        return self.custom.read(f"{where}.custom")


def function_or_custom(given: Any) -> str:
    """Tags a tool. One of any other type is read as a function, which refuses its type."""
    kind = given.get("type") if isinstance(given, dict) else getattr(given, "type", None)
    return "custom" if kind == "custom" else "function"


ChatTool = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")],
    Discriminator(function_or_custom),
]


class Named(OpenObject):
    type: Literal["function"]
    function: Function

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [self.function.name]


class NamedCustom(OpenObject):
    type: Literal["custom"]
    custom: Custom

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [self.custom.name]


class NamedFunction(RequestObject):
    """This is the deprecated `function_call`."""

    name: str

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        return "required", [self.name]


class AllowedList(RequestObject):
    mode: Literal["auto", "required"]
    tools: list[Annotated[Named | NamedCustom, Field(discriminator="type")]]


class Allowed(RequestObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList

    @property
    def allowed(self) -> tuple[Mode, list[str]]:
        listed = self.allowed_tools
        return listed.mode, [name for tool in listed.tools for name in tool.allowed[1]]


ChatTools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS)]
ChatToolChoice = Mode | Annotated[Named | NamedCustom | Allowed, Field(discriminator="type")]
Functions = Annotated[list[Function], Field(max_length=MAX_TOOLS)]
FunctionChoice = Literal["none", "auto"] | NamedFunction


def read_chat_tools(tools: Sequence[ChatTool]) -> list[Tool]:
    return [tool.read(f"tools[{index}]") for index, tool in enumerate(tools)]


def tool_use(
    tools: Sequence[Tool],
    choice: Any,
    *,
    parallel: bool,
    params: tuple[str, str] = ("tools", "tool_choice"),
) -> ToolUse:
    """Resolves `choice`, which is a mode or an object whose `allowed` gives a mode and names."""
    tools_param, choice_param = params
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        ((name, _),) = Counter(tool.name for tool in tools).most_common(1)
        message = f"'{tools_param}' has more than one function called '{name}'."
        raise InvalidRequest(message, param=tools_param)
    mode, names = (choice, list(by_name)) if isinstance(choice, str) else choice.allowed
    if unknown := [name for name in names if name not in by_name]:
        message = f"'{choice_param}' names '{unknown[0]}', which is not in '{tools_param}'."
        raise InvalidRequest(message, param=choice_param)
    if mode == "required" and not names:
        message = "'tool_choice' requires a call, but there are no tools."
        raise InvalidRequest(message, param="tool_choice")
    exactly_one = getattr(choice, "type", None) in ("function", "custom")
    allowed = () if mode == "none" else tuple(by_name[name] for name in names)
    return ToolUse(allowed, required=mode == "required", parallel=parallel and not exactly_one)
