"""Reads a request's `system` and `messages` into a conversation."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from llmserve.api.anthropic.blocks import (
    BY_TYPE,
    Content,
    DocumentBlock,
    Part,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolDefinition,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
    as_blocks,
)
from llmserve.api.anthropic.tools import ToolSet
from llmserve.api.openai.fields import Effort
from llmserve.api.openai.messages import MAX_MESSAGES, BaseMessage, message_of
from llmserve.api.parsing import RequestObject
from llmserve.chat.conversation import Message
from llmserve.protocol.errors import InvalidRequest

# Claude Code starts its system prompt with this line. It varies, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_OR_TEXT = BeforeValidator(as_blocks)

_UserBlock = Annotated[Content | ToolResultBlock, BY_TYPE]
_ReplyBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock, BY_TYPE]
_SystemBlock = Annotated[TextBlock | ToolAdditionBlock | ToolRemovalBlock, BY_TYPE]


class UserTurn(BaseMessage):
    role: Literal["user"]
    content: Annotated[list[_UserBlock], _OR_TEXT]


class AssistantTurn(BaseMessage):
    role: Literal["assistant"]
    content: Annotated[list[_ReplyBlock], _OR_TEXT]


class TurnConfig(RequestObject):
    effort: Effort | None = None


class SystemTurn(BaseMessage):
    role: Literal["system"]
    content: Annotated[list[_SystemBlock], _OR_TEXT] = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]
SystemPrompt = Annotated[list[TextBlock], _OR_TEXT]


def conversation(system: SystemPrompt, turns: Sequence[Turn], tools: ToolSet) -> list[Message]:
    """Converts turns to messages, and tells `tools` of each tool that they load or remove."""
    texts = (_BILLING_HEADER.sub("", block.text) for block in system)
    instructions = "\n".join(filter(None, texts))
    messages = [Message("system", instructions)] if instructions else []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    # Consecutive messages with one role are one turn.
    for role, numbered in groupby(enumerate(turns), lambda pair: pair[1].role):
        group = dict(numbered)
        if role == "user":
            messages += _from_user([t for t in group.values() if t.role == "user"], tools)
        elif role == "assistant":
            messages.append(_reply([t for t in group.values() if t.role == "assistant"]))
        else:
            lines = (
                line
                for at, turn in group.items()
                if turn.role == "system"
                for line in _system_lines(turn, f"messages[{at}]", tools, is_past=at < last_user)
            )
            if text := "\n".join(lines):
                messages.append(Message("system", text))
    if not messages:
        raise InvalidRequest("'messages' holds nothing to show the model.", param="messages")
    if len(messages) > MAX_MESSAGES:
        message = f"With its tool results, 'messages' is above the limit of {MAX_MESSAGES} items."
        raise InvalidRequest(message, param="messages")
    return messages


def _from_user(turns: Sequence[UserTurn], tools: ToolSet) -> Iterator[Message]:
    """Yields a message for each tool result, and then one for the rest of the content."""
    blocks = [block for turn in turns for block in turn.content]
    for block in blocks:
        if isinstance(block, ToolResultBlock):
            result = message_of(
                "tool", _parts(block.content, tools), tool_call_id=block.tool_use_id
            )
            # No chat template has a flag for failure, so the text has to say it.
            has_failed = block.is_error or block.status == "failed"
            says_so = result.content[:5].lower() == "error"
            yield result.with_prefix("Error: ") if has_failed and not says_so else result
    rest = [block for block in blocks if not isinstance(block, ToolResultBlock)]
    if rest or not blocks:
        yield message_of("user", _parts(rest, tools))


def _parts(blocks: Iterable[Content | ToolReferenceBlock], tools: ToolSet) -> list[Part]:
    parts: list[Part] = []
    for block in blocks:
        match block:
            case DocumentBlock() | SearchResultBlock():
                parts += block.parts()
            case ToolReferenceBlock():
                parts.append(TextBlock(text=tools.load(block.tool_name)))
            case _:
                parts.append(block)
    return parts


def _reply(turns: Sequence[AssistantTurn]) -> Message:
    blocks = [block for turn in turns for block in turn.content]
    thoughts = (b.thinking or b.omitted for b in blocks if isinstance(b, ThinkingBlock))
    return message_of(
        "assistant",
        [block for block in blocks if isinstance(block, TextBlock)],
        tool_calls=tuple(block.read() for block in blocks if isinstance(block, ToolUseBlock)),
        reasoning="\n".join(filter(None, thoughts)) or None,
    )


def _system_lines(turn: SystemTurn, where: str, tools: ToolSet, *, is_past: bool) -> Iterator[str]:
    for index, block in enumerate(turn.content):
        if isinstance(block, TextBlock):
            if not (is_past and turn.clear_at == "next_user_message"):
                yield block.text
        elif isinstance(block, ToolRemovalBlock):
            yield tools.remove(block.tool.name)
        elif isinstance(block.tool, ToolDefinition):
            param = f"{where}.content[{index}].tool.definition"
            yield tools.define(block.tool.definition.read(param))
        else:
            yield tools.load(block.tool.name)
