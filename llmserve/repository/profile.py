"""Defines a profile: what llmserve needs to know about a model, beyond its tensors."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from llmserve.repository.parser_names import ReasoningParser, ToolCallParser

Names = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]
_Adapters = Annotated[
    dict[str, str],
    BeforeValidator(lambda given: dict.fromkeys(given, "") if isinstance(given, list) else given),
]


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    names: Names = []
    """Clients use these in place of Triton's name for the model."""
    aliases: Names = []
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: Path | None = None
    default_chat_template_kwargs: dict[str, JsonValue] | None = None
    context_length: Annotated[int, Field(gt=0)] | None = None
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: ReasoningParser | None = None
    adapters: _Adapters = {}
    """This maps each LoRA adapter to its folder, which is empty if the backend needs none."""
    grammar_backend: Literal["guidance", "other"] = "other"
    allow_control_text: bool = False
    use_text_input: bool = False
    """If set, the model is called through `text_input`, even if it has a better interface."""

    def updated(self, other: "Profile") -> Self:
        """Returns this profile, overridden by the fields that `other` sets."""
        changes: dict[str, Any] = other.model_dump(exclude_unset=True, exclude_none=True)
        if "tokenizer" in changes and changes["tokenizer"] != self.tokenizer:
            changes.setdefault("tokenizer_revision", None)
        return self.model_copy(update=changes)
