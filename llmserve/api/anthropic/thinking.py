"""Reads a request's thinking settings, and carries omitted thinking in a block's signature."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from llmserve.api.parsing import Integer, RequestObject, unsupported
from llmserve.chat.conversation import Message

# This is "llmserve1" in base64. A signature proves nothing, since a client may write any history.
_SIGNATURE_PREFIX = "bGxtc2VydmUx"


class Thinking(RequestObject):
    # `block_binding` says what to do when a signature fails a check, and none is checked.
    ignored_fields: ClassVar = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class ThinkingTurns(RequestObject):
    type: Literal["thinking_turns"]
    value: Annotated[Integer, Field(ge=1)]


class AllTurns(RequestObject):
    type: Literal["all"]


class ClearThinking(RequestObject):
    no_op_values: ClassVar = {"keep": ("all",)}

    type: str
    keep: Annotated[ThinkingTurns | AllTurns, Field(discriminator="type")] | None = None

    @field_validator("type")
    @classmethod
    def _clears_thinking(cls, given: str) -> str:
        if given != "clear_thinking_20251015":
            raise unsupported("the only edit that this server makes is 'clear_thinking_20251015'")
        return given


class ContextManagement(RequestObject):
    edits: list[ClearThinking] = Field(default_factory=list)

    def apply(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Clears the reasoning of older turns. A turn lasts until the user's next message."""
        limits = [edit.keep.value for edit in self.edits if isinstance(edit.keep, ThinkingTurns)]
        if not limits:
            return messages
        turn, numbered = 0, []
        for message in messages:
            turn += message.role == "user"
            numbered.append((turn, message))
        with_reasoning = sorted({turn for turn, message in numbered if message.reasoning})
        cleared = set(with_reasoning[: -min(limits)])
        return [replace(m, reasoning=None) if turn in cleared else m for turn, m in numbered]


def signature(omitted: str) -> str:
    """Returns a signature that holds the thinking which its block does not show."""
    return _SIGNATURE_PREFIX + base64.b64encode(omitted.encode()).decode()


def thinking_in(given: str) -> str:
    """Returns the thinking in a signature. Only the server that wrote one can read it."""
    if not given.startswith(_SIGNATURE_PREFIX):
        return ""
    return base64.b64decode(given.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
