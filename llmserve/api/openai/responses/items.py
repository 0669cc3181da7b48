"""The items of a request's `input`, and the conversation that they make."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag, model_validator

from llmserve.api.openai.images import DataUrl, Detail
from llmserve.api.openai.messages import RefusalPart, UnreadablePart, message_of
from llmserve.api.parsing import Wire, by_type, refusal
from llmserve.chat.conversation import Message, ToolCall
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Image


class Item(Wire):
    """Clients send output items back whole, with whatever their SDK has added."""

    inert: ClassVar = frozenset(
        {
            *("id", "status", "phase", "caller", "annotations", "logprobs", "summary"),
            *("parsed", "parsed_arguments", "prompt_cache_breakpoint"),
        }
    )


class TextPart(Item):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class ImagePart(Item):
    type: Literal["input_image"]
    image_url: DataUrl
    detail: Detail = "auto"

    @property
    def image(self) -> Image:
        return Image(self.image_url, self.detail == "low")


_Part = Annotated[TextPart | RefusalPart | ImagePart | UnreadablePart, Field(discriminator="type")]


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["developer", "system", "user", "assistant"]
    content: str | list[_Part]


class FunctionCallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class FunctionOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    namespace: str | None = None
    output: str | list[_Part]


class ReasoningItem(Item):
    # Only the server that encrypted it can read that. Ours sends its reasoning in the clear.
    inert: ClassVar = Item.inert | {"encrypted_content"}

    type: Literal["reasoning"]
    content: list[TextPart] = Field(default_factory=list)


class ItemReference(Wire):
    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        raise refusal("an 'item_reference' needs stored state; send the item itself")


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    by_type("message"),
]


def flat_name(name: str, namespace: str | None) -> str:
    """Models know nothing of namespaces."""
    return f"{namespace}.{name}" if namespace else name


def conversation(items: Sequence[InputItem]) -> list[Message]:
    """One turn of the model's is up to three kinds of item: reasoning, a message, and calls."""
    messages: list[Message] = []

    def open_turn() -> Message:
        is_open = messages and messages[-1].role == "assistant"
        return messages.pop() if is_open else Message("assistant", "")

    for index, item in enumerate(items):
        match item:
            case ReasoningItem(content=parts) if parts:
                messages.append(
                    Message("assistant", "", reasoning=message_of("assistant", parts).content)
                )
            case MessageItem():
                message = message_of(item.role, item.content)
                if item.role == "assistant" and messages and _is_only_thought(messages[-1]):
                    message = replace(message, reasoning=messages.pop().reasoning)
                messages.append(message)
            case FunctionCallItem():
                call = ToolCall(item.call_id, flat_name(item.name, item.namespace), item.arguments)
                turn = open_turn()
                messages.append(replace(turn, tool_calls=(*turn.tool_calls, call)))
            case FunctionOutputItem():
                messages.append(message_of("tool", item.output, tool_call_id=item.call_id))
        if messages and messages[-1].images and messages[-1].role != "user":
            raise Unsupported(f"input[{index}]", "only a user's message can hold an image")
    return messages


def _is_only_thought(message: Message) -> bool:
    return bool(message.reasoning) and not (message.content or message.tool_calls)
