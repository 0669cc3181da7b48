"""Reads the items of a request's `input` into a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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


@dataclass
class _Reply:
    """Collects the items of one assistant's turn."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    @property
    def is_only_reasoning(self) -> bool:
        return bool(self.thoughts) and not (self.texts or self.calls)

    def add(self, text: str, thinking: str | None) -> None:
        """Adds a message. After a reasoning item, the message's own thinking only repeats it."""
        if thinking and not self.is_only_reasoning:
            self.thoughts.append(thinking)
        if text:
            self.texts.append(text)

    def read(self) -> Message:
        text, reasoning = "\n".join(self.texts), "\n".join(self.thoughts) or None
        return Message("assistant", text, tool_calls=tuple(self.calls), reasoning=reasoning)


def conversation(items: Sequence[InputItem]) -> list[Message]:
    """Converts items to messages. A turn's reasoning, text and calls become one message."""
    turns: list[Message | _Reply] = []

    def reply(*, is_call: bool = False) -> _Reply:
        # What follows a call joins its turn, because templates need the result to come next.
        last = turns[-1] if turns else None
        if isinstance(last, _Reply) and (is_call or last.calls or last.is_only_reasoning):
            return last
        turns.append(new := _Reply())
        return new

    for index, item in enumerate(items):
        match item:
            case ReasoningItem() if reasoning := item.read():
                reply().thoughts.append(reasoning)
            case MessageItem():
                message = message_of(item.role, item.content)
                if message.images and item.role != "user":
                    reason = "only a user's message or a call's output can hold an image"
                    raise Unsupported(f"input[{index}]", reason)
                if item.role == "assistant":
                    reply().add(message.content, item.read_thinking([]))
                else:
                    turns.append(message)
            case FunctionCallItem() | CustomCallItem():
                call = ToolCall(item.call_id, flat_name(item.name, item.namespace), item.arguments)
                reply(is_call=True).calls.append(call)
            case FunctionOutputItem() | CustomOutputItem():
                turns.append(message_of("tool", item.output, tool_call_id=item.call_id))
    return [turn.read() if isinstance(turn, _Reply) else turn for turn in turns]
