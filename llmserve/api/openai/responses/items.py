"""Reads the items of a request's `input` into a conversation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag

from llmserve.api.openai.messages import (
    IMAGE_OPTIONS,
    BaseMessage,
    Detail,
    ImageAddress,
    RefusalPart,
    UnreadablePart,
    message_of,
)
from llmserve.api.openai.thinking import WithThinking, text_in
from llmserve.api.parsing import OpenObject, by_type
from llmserve.chat.conversation import Message, ToolCall
from llmserve.constraints.custom_input import as_arguments
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Image


class TextPart(OpenObject):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class ImagePart(OpenObject):
    unimplemented_fields: ClassVar = IMAGE_OPTIONS | {"file_id"}

    type: Literal["input_image"]
    image_url: ImageAddress
    detail: Detail = "auto"

    @property
    def image(self) -> Image:
        return Image(self.image_url.data, self.detail == "low")


_Part = Annotated[TextPart | RefusalPart | ImagePart | UnreadablePart, Field(discriminator="type")]


class MessageItem(BaseMessage, WithThinking):
    type: Literal["message"] = "message"
    role: Literal["developer", "system", "user", "assistant"]
    content: str | list[_Part]


class FunctionCallItem(OpenObject):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(OpenObject):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> str:
        return as_arguments(self.input)


class FunctionOutputItem(OpenObject):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    namespace: str | None = None
    output: str | list[_Part]


class CustomOutputItem(OpenObject):
    type: Literal["custom_tool_call_output"]
    call_id: str
    output: str | list[_Part]


class ReasoningItem(OpenObject):
    """Its `encrypted_content` is ignored, because only the server that wrote it can read it."""

    type: Literal["reasoning"]
    content: list[TextPart] = Field(default_factory=list)
    summary: Any = None

    def read(self) -> str:
        # Some clients send all reasoning back as a summary.
        return message_of("assistant", self.content).content or text_in(self.summary)


class ItemReference(OpenObject):
    """Names a stored item, which takes its place before the conversation is read."""

    type: Literal["item_reference"] = "item_reference"
    id: str


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CustomOutputItem, Tag("custom_tool_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    by_type("message"),
]


def flat_name(name: str, namespace: str | None) -> str:
    """Returns the name that the model sees, since models know nothing of namespaces."""
    return f"{namespace}.{name}" if namespace else name


def conversation(items: Sequence[InputItem]) -> list[Message]:
    """Converts items to messages. A turn's reasoning, text and calls become one message."""
    messages: list[Message] = []
    for index, item in enumerate(items):
        match item:
            case ReasoningItem() if reasoning := item.read():
                if messages and _is_only_reasoning(messages[-1]):
                    reasoning = f"{messages.pop().reasoning}\n{reasoning}"
                messages.append(Message("assistant", "", reasoning=reasoning))
            case MessageItem():
                message = message_of(item.role, item.content)
                if item.role == "assistant" and messages and _is_only_reasoning(messages[-1]):
                    message = replace(message, reasoning=messages.pop().reasoning)
                elif item.role == "assistant":
                    message = replace(message, reasoning=item.read_thinking([]))
                messages.append(message)
            case FunctionCallItem() | CustomCallItem():
                call = ToolCall(item.call_id, flat_name(item.name, item.namespace), item.arguments)
                is_same_turn = messages and messages[-1].role == "assistant"
                turn = messages.pop() if is_same_turn else Message("assistant", "")
                messages.append(replace(turn, tool_calls=(*turn.tool_calls, call)))
            case FunctionOutputItem() | CustomOutputItem():
                messages.append(message_of("tool", item.output, tool_call_id=item.call_id))
        if messages and messages[-1].images and messages[-1].role not in ("user", "tool"):
            raise Unsupported(
                f"input[{index}]", "only a user's message or a call's output can hold an image"
            )
    return messages


def _is_only_reasoning(message: Message) -> bool:
    return bool(message.reasoning) and not (message.content or message.tool_calls)
