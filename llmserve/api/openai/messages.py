"""Reads the messages of a chat request."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, Tag, ValidationInfo, WithJsonSchema, model_validator

from llmserve.api.media import ImageSource, Media, NotAllowed
from llmserve.api.openai.thinking import ThinkingPart, WithThinking, split_thinking
from llmserve.api.parsing import OpenObject, RequestObject, by_type, unsupported
from llmserve.chat.conversation import Message, Role, ToolCall
from llmserve.constraints.custom_input import as_arguments
from llmserve.protocol.tasks import Image

MAX_MESSAGES = 10_000

# Other servers size an image by these fields.
IMAGE_OPTIONS = frozenset({"min_pixels", "max_pixels", "resized_height", "resized_width"})


def _image_source(url: Any, info: ValidationInfo) -> ImageSource:
    if not isinstance(url, str):
        raise ValueError("expected a string")
    media: Media = info.context or Media()
    try:
        return media.add(url)
    except NotAllowed as error:
        raise unsupported(str(error)) from error


ImageAddress = Annotated[
    ImageSource, PlainValidator(_image_source), WithJsonSchema({"type": "string"})
]
Detail = Literal["auto", "low", "high", "original"]


class BaseMessage(OpenObject):
    # Other servers show these to the model, or continue a message that is a `prefix` or `partial`.
    unimplemented_fields: ClassVar = frozenset(
        {"audio", "images", "tools", "tool_calls", "function_call", "prefix", "partial"}
    )

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        # Beside `content`, these are a client's own copy of it. Without it, they are the message.
        is_content = name in ("parts", "text") and given.get("content") is None
        return is_content or super().refuses(name, given)


class TextPart(OpenObject):
    type: Literal["text"]
    text: str


class RefusalPart(OpenObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(OpenObject):
    unimplemented_fields: ClassVar = IMAGE_OPTIONS

    url: ImageAddress
    detail: Detail = "auto"


class ImagePart(OpenObject):
    unimplemented_fields: ClassVar = IMAGE_OPTIONS

    type: Literal["image_url"]
    image_url: ImageUrl

    @property
    def image(self) -> Image:
        return Image(self.image_url.url.data, self.image_url.detail == "low")


class UnreadablePart(RequestObject):
    type: Literal["input_audio", "file", "input_file"]

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        raise unsupported(f"content of type '{given['type']}' cannot be read")


_Content = str | list[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]
_ReplyPart = Annotated[TextPart | RefusalPart | ThinkingPart, Field(discriminator="type")]
_ResultPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
_UserPart = Annotated[TextPart | ImagePart | UnreadablePart, Field(discriminator="type")]


def message_of(role: Role, content: str | Sequence[Any], **rest: Any) -> Message:
    """Builds a message from text and image parts. Adjacent texts are joined by newlines."""
    if isinstance(content, str):
        return Message(role, content, **rest)
    text, images = "", []
    given: Sequence[Any] = content
    for is_text, parts in groupby(given, key=lambda part: hasattr(part, "text")):
        if is_text:
            text += "\n".join(part.text for part in parts)
        else:
            images += [(len(text), part.image) for part in parts]
    return Message(role, text, images=tuple(images), **rest)


class Instructions(BaseMessage):
    role: Literal["developer", "system"]
    content: _Content
    name: str | None = None

    def read(self) -> Message:
        return message_of(self.role, self.content, name=self.name)


class UserMessage(BaseMessage):
    role: Literal["user"]
    content: str | list[_UserPart]
    name: str | None = None

    def read(self) -> Message:
        return message_of("user", self.content, name=self.name)


class FunctionCall(OpenObject):
    name: str
    arguments: str = ""

    @classmethod
    def refuses(cls, name: str, given: dict[str, Any]) -> bool:
        return name in ("args", "input", "parameters") and not given.get("arguments")


class FunctionToolCall(OpenObject):
    type: Literal["function"] = "function"
    id: str
    function: FunctionCall

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class CustomCall(OpenObject):
    name: str
    input: str


class CustomToolCall(OpenObject):
    type: Literal["custom"]
    id: str
    custom: CustomCall

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.custom.name, as_arguments(self.custom.input))


_ToolCall = Annotated[
    Annotated[FunctionToolCall, Tag("function")] | Annotated[CustomToolCall, Tag("custom")],
    by_type("function"),
]


class AssistantMessage(BaseMessage, WithThinking):
    role: Literal["assistant"]
    content: str | list[_ReplyPart] = ""
    refusal: str = ""
    name: str | None = None
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None

    def read(self) -> Message:
        calls = [call.read() for call in self.tool_calls]
        if legacy := self.function_call:
            calls.append(ToolCall(legacy.name, legacy.name, legacy.arguments))
        thinking, rest = split_thinking(self.content)
        text = message_of("assistant", rest).content
        content = "\n".join(filter(None, [text, self.refusal]))
        reasoning = self.read_thinking(thinking)
        return Message("assistant", content, self.name, tuple(calls), reasoning=reasoning)


class ToolMessage(BaseMessage):
    role: Literal["tool"]
    content: str | list[_ResultPart] = ""
    tool_call_id: str
    name: str | None = None

    def read(self) -> Message:
        return message_of("tool", self.content, name=self.name, tool_call_id=self.tool_call_id)


class FunctionMessage(BaseMessage):
    """This is the deprecated form of a `tool` message. The name stands in for a call id."""

    role: Literal["function"]
    content: str = ""
    name: str

    def read(self) -> Message:
        return Message("tool", self.content, self.name, tool_call_id=self.name)


ChatMessage = Annotated[
    Instructions | UserMessage | AssistantMessage | ToolMessage | FunctionMessage,
    Field(discriminator="role"),
]
ChatMessages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
