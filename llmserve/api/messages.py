"""Chat messages as they come over the wire."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from llmserve.api.wire import Wire, refusal
from llmserve.generation.conversation import Message, ToolCall

_CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class TextPart(Wire):
    inert: ClassVar = _CACHE_HINTS

    type: Literal["text"]
    text: str


class RefusalPart(Wire):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaPart(Wire):
    type: Literal["image_url", "input_audio", "file"]

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        raise refusal(f"content of type '{given['type']}' cannot be read, only text")


_Part = Annotated[TextPart | RefusalPart | MediaPart, Field(discriminator="type")]
_Content = str | list[_Part]


def _text(content: _Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if not isinstance(part, MediaPart))


class PlainMessage(Wire):
    inert: ClassVar = _CACHE_HINTS

    role: Literal["developer", "system", "user"]
    content: _Content
    name: str | None = None

    def read(self) -> Message:
        return Message(self.role, _text(self.content), self.name)


class FunctionCall(Wire):
    inert: ClassVar = frozenset({"parsed_arguments"})

    name: str
    arguments: str = ""


class FunctionToolCall(Wire):
    inert: ClassVar = frozenset({"index"})

    type: Literal["function"] = "function"
    id: str
    function: FunctionCall

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class CustomCall(Wire):
    name: str
    input: str


class CustomToolCall(Wire):
    type: Literal["custom"]
    id: str
    custom: CustomCall

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.custom.name, self.custom.input)


class AssistantMessage(Wire):
    # Clients send replies back whole, with whatever their SDK has added.
    inert: ClassVar = _CACHE_HINTS | {"annotations", "parsed"}

    role: Literal["assistant"]
    content: _Content = ""
    refusal: str = ""
    name: str | None = None
    tool_calls: list[FunctionToolCall | CustomToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None

    def read(self) -> Message:
        calls = [call.read() for call in self.tool_calls]
        if legacy := self.function_call:
            calls.append(ToolCall(legacy.name, legacy.name, legacy.arguments))
        content = "\n".join(filter(None, [_text(self.content), self.refusal]))
        return Message("assistant", content, self.name, tuple(calls))


class ToolMessage(Wire):
    inert: ClassVar = _CACHE_HINTS

    role: Literal["tool"]
    content: _Content = ""
    tool_call_id: str
    name: str | None = None

    def read(self) -> Message:
        return Message("tool", _text(self.content), self.name, tool_call_id=self.tool_call_id)


class FunctionMessage(Wire):
    """What came before `tool` messages. Its calls have no ids, so the name stands in."""

    role: Literal["function"]
    content: str = ""
    name: str

    def read(self) -> Message:
        return Message("tool", self.content, self.name, tool_call_id=self.name)


ChatMessage = Annotated[
    PlainMessage | AssistantMessage | ToolMessage | FunctionMessage, Field(discriminator="role")
]
