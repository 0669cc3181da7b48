"""Rewrites a client's conversation into one that a model's chat template can render."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, Literal

from llmserve.chat.tools import ToolFormat, render_results
from llmserve.protocol.tasks import Image

Role = Literal["developer", "system", "user", "assistant", "tool"]
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None
    images: tuple[tuple[int, Image], ...] = ()
    """Each image is paired with its offset in `content`."""

    def with_prefix(self, text: str) -> "Message":
        images = tuple((offset + len(text), image) for offset, image in self.images)
        return replace(self, content=text + self.content, images=images)


@dataclass(frozen=True)
class Capabilities:
    """Lists what a chat template can render. The default is only alternating turns of text."""

    content_parts: bool = False
    """Content must be a list of typed parts."""
    developer_role: bool = False
    system_role: bool = False
    late_system: bool = False
    """A system message may follow other messages."""
    repeated_roles: bool = False
    assistant_first: bool = False
    names: bool = False
    tools: bool = False
    tool_history: bool = False
    """Earlier tool calls and their results are rendered."""
    text_with_calls: bool = False
    parallel_calls: bool = False
    any_call_id: bool = False


def adapt(
    messages: Sequence[Message], supports: Capabilities, tool_format: ToolFormat
) -> list[Message]:
    """Rewrites `messages` to use only what the template supports, so that it drops nothing."""
    turns = [_adapt_role_and_name(message, supports) for message in messages]
    if not supports.tool_history:
        turns = list(_tools_as_text(turns, tool_format))
    elif not supports.parallel_calls:
        turns = _one_call_per_turn(turns)
    if supports.repeated_roles and not supports.text_with_calls:
        turns = _text_before_calls(turns)
    if not supports.late_system:
        turns = _system_first(turns)
    if not supports.system_role:
        turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
    if not supports.assistant_first:
        turns = _user_first(turns)
    if not (supports.repeated_roles and supports.system_role):
        turns = _alternate_roles(turns)
    return turns


def with_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    """Appends `instructions` to the system message, which is created if there is none."""
    first, *rest = messages
    if first.role in _SYSTEM_ROLES:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Message("system", instructions), *messages]


def serialise(message: Message, supports: Capabilities) -> dict[str, Any]:
    """Returns the message as the dictionary that Hugging Face templates read."""

    def call_id(given: str) -> str:
        # Mistral's templates require an id of nine letters and digits.
        if supports.any_call_id or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    as_parts = supports.content_parts or message.images
    content = _content_parts(message) if as_parts else message.content
    serialised: dict[str, Any] = {"role": message.role, "content": content}
    if message.reasoning:
        serialised["reasoning_content"] = message.reasoning
    if message.name:
        serialised["name"] = message.name
    if message.tool_call_id is not None:
        serialised["tool_call_id"] = call_id(message.tool_call_id)
    if message.tool_calls:
        serialised["tool_calls"] = [
            {"id": call_id(call.id), "type": "function", "function": _serialise_function(call)}
            for call in message.tool_calls
        ]
    return serialised


def _content_parts(message: Message) -> list[dict[str, str]]:
    parts, start = [], 0
    for offset, _ in message.images:
        if offset > start:
            parts.append({"type": "text", "text": message.content[start:offset]})
        parts.append({"type": "image"})
        start = offset
    if start < len(message.content) or not parts:
        parts.append({"type": "text", "text": message.content[start:]})
    return parts


def _serialise_function(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # An escaped lone surrogate fails here.
    except (ValueError, RecursionError):
        arguments = call.arguments  # Clients also send back truncated calls.
    return {"name": call.name, "arguments": arguments}


def _adapt_role_and_name(message: Message, supports: Capabilities) -> Message:
    if message.role == "developer" and not supports.developer_role:
        return replace(message, role="system")
    # Only users are labelled: a model that sees its own turns labelled starts to label its replies.
    if message.role == "user" and message.name and not supports.names:
        return replace(message.with_prefix(f"{message.name}: "), name=None)
    return message


def _tools_as_text(turns: Sequence[Message], tool_format: ToolFormat) -> Iterator[Message]:
    for are_results, group in groupby(turns, key=lambda turn: turn.role == "tool"):
        if are_results:
            yield Message("user", render_results(result.content for result in group))
        else:
            yield from (
                _calls_as_text(turn, tool_format) if turn.tool_calls else turn for turn in group
            )


def _calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    calls = tool_format.spell(
        (call.name, json.dumps(_serialise_function(call)["arguments"], ensure_ascii=False))
        for call in message.tool_calls
    )
    content = f"{message.content}\n{calls}" if message.content else calls
    return replace(message, content=content, tool_calls=())


def _one_call_per_turn(turns: Sequence[Message]) -> list[Message]:
    """Rewrites parallel calls as consecutive turns, each followed by its result."""
    serial: list[Message] = []
    pending: deque[Message] = deque()
    for turn in turns:
        if turn.role == "tool":
            call = next((c for c in pending if c.tool_calls[0].id == turn.tool_call_id), None)
            if call:
                pending.remove(call)
                serial.append(call)
            serial.append(turn)
            continue
        serial += pending  # These calls got no result.
        pending = deque(
            replace(turn, content="" if index else turn.content, tool_calls=(call,))
            for index, call in enumerate(turn.tool_calls)
        )
        if not pending:
            serial.append(turn)
    return [*serial, *pending]


def _text_before_calls(turns: Sequence[Message]) -> list[Message]:
    separated = []
    for turn in turns:
        if turn.content and turn.tool_calls:
            separated += [replace(turn, tool_calls=()), replace(turn, content="")]
        else:
            separated.append(turn)
    return separated


def _system_first(turns: Sequence[Message]) -> list[Message]:
    instructions = [turn for turn in turns if turn.role in _SYSTEM_ROLES]
    others = [turn for turn in turns if turn.role not in _SYSTEM_ROLES]
    return [reduce(_merge, instructions), *others] if instructions else others


def _user_first(turns: list[Message]) -> list[Message]:
    first = next((i for i, turn in enumerate(turns) if turn.role not in _SYSTEM_ROLES), len(turns))
    if first < len(turns) and turns[first].role == "user":
        return turns
    return [*turns[:first], Message("user", ""), *turns[first:]]


def _alternate_roles(turns: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for turn in turns:
        if merged and (merged[-1].role, turn.role) == ("tool", "user"):
            merged += [Message("assistant", ""), turn]
        elif merged and merged[-1].role == turn.role != "tool" and not merged[-1].tool_calls:
            merged[-1] = _merge(merged[-1], turn)
        else:
            merged.append(turn)
    return merged


def _merge(first: Message, second: Message) -> Message:
    joined = second.with_prefix(
        first.content + ("\n\n" if first.content and second.content else "")
    )
    return replace(joined, images=first.images + joined.images)
