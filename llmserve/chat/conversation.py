"""Rewrites a client's conversation into one that a model's chat template can render."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

from llmserve.protocol.surrogates import without_lone_surrogates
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
    """A system message that follows other messages is rendered in its place."""
    repeated_roles: bool = False
    assistant_first: bool = False
    empty_reply: bool = True
    """An assistant's message may have neither text nor calls."""
    names: bool = False
    tools: bool = False
    needs_tools: bool = False
    """The template fails unless it is given a list of tools, as a `tool_use` template may."""
    tool_history: bool = False
    """Earlier tool calls and their results are rendered."""
    text_with_calls: bool = False
    continues_after_text: bool = True
    """The prompt asks for a reply even if the last calls had text. Gemma 4's ends the turn."""
    parallel_calls: bool = False
    tool_role: bool = False
    images: bool = False
    """An image part in a user's message is rendered as the model's placeholder."""
    result_images: bool = False
    """So is an image part in a tool's result."""
    call_ids: Literal["any", "short", "named"] = "short"
    """Mistral's templates need nine letters and digits, and Kimi's read a call's name there."""
    arguments_as_text: bool = False
    null_content: bool = False
    """Beside tool calls, empty content is rendered, so no content has to be null."""
    required_tool_fields: tuple[str, ...] = ()
    """The template fails on a tool that lacks one of these."""
    reasoning_key: str | None = None
    """Earlier reasoning is read from this field of a message, or from a content `part`."""
    needs_reasoning: bool = False
    """Every reply must have that field, even if it is empty."""
    reasoning_beside_text: bool = True
    """A turn with tool calls may have both reasoning and text."""


def adapt(messages: Sequence[Message], supports: Capabilities) -> list[Message]:
    """Rewrites `messages` to use only what the template supports, so that it drops nothing."""
    turns = [_adapt_message(message, supports) for message in messages]
    if not supports.parallel_calls:
        turns = _one_call_per_turn(turns)
    if supports.repeated_roles and not supports.text_with_calls:
        turns = text_before_calls(turns)
    if not supports.late_system:
        turns = _one_system_message(turns)
    if not supports.system_role:
        turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
    if not supports.assistant_first:
        turns = _user_first(turns)
    if not (supports.repeated_roles and supports.system_role):
        turns = _alternate_roles(turns, "" if supports.empty_reply else "OK.")
    return turns


def without_late_system(messages: Sequence[Message], supports: Capabilities) -> list[Message]:
    """Keeps late system messages in place. At the front, each would cost the whole prefix cache."""
    count = _leading_instructions(messages)
    turns = list(messages[:count])
    for message in messages[count:]:
        if message.role not in _SYSTEM_ROLES:
            turns.append(message)
        elif turns[-1].role == "tool" and supports.reasoning_key:
            # A user's message would make the template drop all the reasoning of the tool loop.
            turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n\n{message.content}")
        else:
            turns.append(replace(message, role="user"))
    return turns


def text_before_calls(turns: Sequence[Message]) -> list[Message]:
    """Gives a turn of its own to any text beside tool calls."""
    separated = []
    for turn in turns:
        if turn.content and turn.tool_calls:
            separated += [replace(turn, tool_calls=(), reasoning=None), replace(turn, content="")]
        else:
            separated.append(turn)
    return separated


def with_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    """Appends `instructions` to the system message, which is created if there is none."""
    first, *rest = messages
    if first.role in _SYSTEM_ROLES:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Message("system", instructions), *messages]


def serialise(messages: Sequence[Message], supports: Capabilities) -> list[dict[str, Any]]:
    """Returns the messages as the dictionaries that Hugging Face templates read."""
    ids: dict[str, str] = {}
    count = itertools.count()

    def call_id(given: str, name: str | None = None) -> str:
        if supports.call_ids == "named":
            if name:
                ids[given] = f"functions.{name}:{next(count)}"
            return ids.get(given, given)
        if supports.call_ids == "any" or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def function(call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments or "{}" if supports.arguments_as_text else parsed_arguments(call)
        return {"name": call.name, "arguments": arguments}

    def one(message: Message) -> dict[str, Any]:
        serialised: dict[str, Any] = {"role": message.role, "content": message.content}
        if supports.content_parts or message.images:
            serialised["content"] = _content_parts(message)
        if supports.null_content and message.tool_calls and not message.content:
            serialised["content"] = None
        if message.reasoning and supports.reasoning_key == "part":
            text = _content_parts(message) if message.content else []
            serialised["content"] = [{"type": "thinking", "thinking": message.reasoning}, *text]
        elif message.reasoning or (supports.needs_reasoning and message.role == "assistant"):
            serialised[supports.reasoning_key or "reasoning_content"] = message.reasoning or ""
        if message.name:
            serialised["name"] = message.name
        if message.tool_call_id is not None:
            serialised["tool_call_id"] = call_id(message.tool_call_id)
        if message.tool_calls:
            serialised["tool_calls"] = [
                {"id": call_id(call.id, call.name), "type": "function", "function": function(call)}
                for call in message.tool_calls
            ]
        return serialised

    return list(map(one, messages))


def parsed_arguments(call: ToolCall) -> Any:
    try:
        return json.loads(without_lone_surrogates(call.arguments.encode()).decode() or "{}")
    except (ValueError, RecursionError):
        return call.arguments  # Clients also send back truncated calls.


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


def _adapt_message(message: Message, supports: Capabilities) -> Message:
    if message.tool_calls and message.reasoning and not supports.reasoning_beside_text:
        reasoning = "\n\n".join(filter(None, [message.reasoning, message.content]))
        return replace(message, content="", reasoning=reasoning)
    # Only users are labelled: a model that sees its own turns labelled starts to label its replies.
    if message.role == "user" and message.name and not supports.names:
        return replace(message.with_prefix(f"{message.name}: "), name=None)
    return message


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
            Message("assistant", "", tool_calls=(call,))
            if index
            else replace(turn, tool_calls=(call,))
            for index, call in enumerate(turn.tool_calls)
        )
        if not pending:
            serial.append(turn)
    return [*serial, *pending]


def _leading_instructions(turns: Sequence[Message]) -> int:
    return next((i for i, turn in enumerate(turns) if turn.role not in _SYSTEM_ROLES), len(turns))


def _one_system_message(turns: list[Message]) -> list[Message]:
    count = _leading_instructions(turns)
    return [reduce(_merge, turns[:count]), *turns[count:]] if count else turns


def _user_first(turns: list[Message]) -> list[Message]:
    first = _leading_instructions(turns)
    if first < len(turns) and turns[first].role == "user":
        return turns
    return [*turns[:first], Message("user", ""), *turns[first:]]


def _alternate_roles(turns: Sequence[Message], filler: str) -> list[Message]:
    merged: list[Message] = []
    for turn in turns:
        if merged and (merged[-1].role, turn.role) == ("tool", "user"):
            merged += [Message("assistant", filler), turn]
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
