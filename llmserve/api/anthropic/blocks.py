"""Defines the content blocks that a message may hold."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from llmserve.api.anthropic.thinking import thinking_in
from llmserve.api.anthropic.tools import ClientTool
from llmserve.api.openai.formats import to_json_text
from llmserve.api.openai.messages import ImageAddress
from llmserve.api.openai.tools import ToolName
from llmserve.api.parsing import OpenObject, RequestObject, unsupported
from llmserve.chat.conversation import ToolCall
from llmserve.protocol.tasks import Image

BY_TYPE = Field(discriminator="type")


class TextBlock(OpenObject):
    type: Literal["text"] = "text"
    text: str


class Unreadable(RequestObject):
    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        raise unsupported("this server reads neither PDFs nor uploaded files")


def _as_data_url(data: Any) -> Any:
    return f"data:;base64,{data}" if isinstance(data, str) else data


class Base64Image(OpenObject):
    """Its `media_type` is ignored, because the bytes tell the format."""

    type: Literal["base64"]
    address: Annotated[ImageAddress, BeforeValidator(_as_data_url)] = Field(alias="data")


class UrlImage(OpenObject):
    type: Literal["url"]
    address: ImageAddress = Field(alias="url")


class UnreadableImage(Unreadable):
    type: Literal["file"]


class ImageBlock(OpenObject):
    unimplemented_fields: ClassVar = frozenset({"transformations"})
    no_op_values: ClassVar = {"transformations": ({"oversized_image": "downsize"},)}

    type: Literal["image"]
    source: Annotated[Base64Image | UrlImage | UnreadableImage, BY_TYPE]

    @property
    def image(self) -> Image:
        assert not isinstance(self.source, UnreadableImage)
        return Image(self.source.address.data)


Part = TextBlock | ImageBlock


def as_blocks(content: Any) -> Any:
    """A string is short for one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextSource(OpenObject):
    type: Literal["text"]
    data: str


class ContentSource(OpenObject):
    type: Literal["content"]
    content: Annotated[list[Annotated[Part, BY_TYPE]], BeforeValidator(as_blocks)]


class UnreadableSource(Unreadable):
    type: Literal["base64", "url", "file"]


class Citable(OpenObject):
    unimplemented_fields: ClassVar = frozenset({"citations"})
    no_op_values: ClassVar = {"citations": ({"enabled": False},)}


class DocumentBlock(Citable):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource | UnreadableSource, BY_TYPE]
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        source = self.source
        assert not isinstance(source, UnreadableSource)
        body = [TextBlock(text=source.data)] if isinstance(source, TextSource) else source.content
        return _labelled(body, Title=self.title, Context=self.context)


class SearchResultBlock(Citable):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]

    def parts(self) -> list[Part]:
        return _labelled(self.content, Title=self.title, Source=self.source)


def _labelled(body: Sequence[Part], **labels: str) -> list[Part]:
    return [*(TextBlock(text=f"{name}: {text}") for name, text in labels.items() if text), *body]


class ToolReferenceBlock(OpenObject):
    type: Literal["tool_reference"]
    tool_name: ToolName


Content = Part | DocumentBlock | SearchResultBlock


class ToolResultBlock(OpenObject):
    unimplemented_fields: ClassVar = frozenset({"toolset_name"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Content | ToolReferenceBlock, BY_TYPE]], BeforeValidator(as_blocks)
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolUseBlock(OpenObject):
    unimplemented_fields: ClassVar = frozenset({"toolset_name"})

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def read(self) -> ToolCall:
        return ToolCall(self.id, self.name, to_json_text(self.input))


class ThinkingBlock(OpenObject):
    """A redacted block has no text that this server can read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    omitted: Annotated[str, AfterValidator(thinking_in)] = Field("", alias="signature")


class ToolReference(OpenObject):
    type: Literal["tool_reference"]
    name: ToolName


class ToolDefinition(OpenObject):
    type: Literal["tool_definition"]
    definition: ClientTool


class ToolAdditionBlock(OpenObject):
    type: Literal["tool_addition"]
    tool: Annotated[ToolReference | ToolDefinition, BY_TYPE]


class ToolRemovalBlock(OpenObject):
    type: Literal["tool_removal"]
    tool: ToolReference
