"""A conversation as clients send it, rewritten into the shape that a chat template can take."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, Literal

from llmserve.chat.tools import ToolFormat, report
from llmserve.protocol.tasks import Image

Role = Literal["developer", "system", "user", "assistant", "tool"]
_INSTRUCTING = ("system", "developer")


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
    """Each with its offset in `content`."""

    def after(self, text: str) -> "Message":
        images = tuple((offset + len(text), image) for offset, image in self.images)
        return replace(self, content=text + self.content, images=images)


@dataclass(frozen=True)
class Dialect:
    """What a template can express. The defaults describe one that knows only alternating turns."""

    content_parts: bool = False
    """Content must be a list of typed parts."""
    developer: bool = False
    system: bool = False
    late_system: bool = False
    repeated_roles: bool = False
    assistant_first: bool = False
    names: bool = False
    tools: bool = False
    tool_history: bool = False
    text_with_calls: bool = False
    parallel_calls: bool = False
    any_call_id: bool = False


def adapt(messages: Sequence[Message], dialect: Dialect, calls: ToolFormat) -> list[Message]:
    """Say everything in `messages` using only what `dialect` has, so that nothing is dropped."""
    turns = [_plain_roles(message, dialect) for message in messages]
    if not dialect.tool_history:
        turns = list(_tools_as_text(turns, calls))
    elif not dialect.parallel_calls:
        turns = _one_call_per_turn(turns)
    if dialect.repeated_roles and not dialect.text_with_calls:
        turns = _text_before_calls(turns)
    if not dialect.late_system:
        turns = _system_first(turns)
    if not dialect.system:
        turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
    if not dialect.assistant_first:
        turns = _user_first(turns)
    if not (dialect.repeated_roles and dialect.system):
        turns = _alternate(turns)
    return turns


def instructed(messages: Sequence[Message], instructions: str) -> list[Message]:
    """With `instructions` added to the system message."""
    first, *rest = messages
    if first.role in _INSTRUCTING:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Message("system", instructions), *messages]


def spell(message: Message, dialect: Dialect) -> dict[str, Any]:
    """A message in the form that Hugging Face templates read."""

    def call_id(given: str) -> str:
        # Mistral's templates insist on nine letters and digits.
        if dialect.any_call_id or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    as_parts = dialect.content_parts or message.images
    content = _parts(message) if as_parts else message.content
    spelled: dict[str, Any] = {"role": message.role, "content": content}
    if message.reasoning:
        spelled["reasoning_content"] = message.reasoning
    if message.name:
        spelled["name"] = message.name
    if message.tool_call_id is not None:
        spelled["tool_call_id"] = call_id(message.tool_call_id)
    if message.tool_calls:
        spelled["tool_calls"] = [
            {"id": call_id(call.id), "type": "function", "function": _function(call)}
            for call in message.tool_calls
        ]
    return spelled


def _parts(message: Message) -> list[dict[str, str]]:
    parts, start = [], 0
    for offset, _ in message.images:
        if offset > start:
            parts.append({"type": "text", "text": message.content[start:offset]})
        parts.append({"type": "image"})
        start = offset
    if start < len(message.content) or not parts:
        parts.append({"type": "text", "text": message.content[start:]})
    return parts


def _function(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # An escaped lone surrogate fails here.
    except (ValueError, RecursionError):
        arguments = call.arguments  # Clients send back calls that were cut short, too.
    return {"name": call.name, "arguments": arguments}


def _plain_roles(message: Message, dialect: Dialect) -> Message:
    if message.role == "developer" and not dialect.developer:
        return replace(message, role="system")
    # Only users are labelled: a model that sees its own turns labelled starts to label its replies.
    if message.role == "user" and message.name and not dialect.names:
        return replace(message.after(f"{message.name}: "), name=None)
    return message


def _tools_as_text(turns: Sequence[Message], form: ToolFormat) -> Iterator[Message]:
    for are_results, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        if are_results:
            yield Message("user", report(result.content for result in run))
        else:
            yield from (_calls_as_text(turn, form) if turn.tool_calls else turn for turn in run)


def _calls_as_text(message: Message, form: ToolFormat) -> Message:
    calls = form.spell(
        (call.name, json.dumps(_function(call)["arguments"], ensure_ascii=False))
        for call in message.tool_calls
    )
    content = f"{message.content}\n{calls}" if message.content else calls
    return replace(message, content=content, tool_calls=())


def _one_call_per_turn(turns: Sequence[Message]) -> list[Message]:
    """Parallel calls become a series, each followed by its result."""
    serial: list[Message] = []
    waiting: deque[Message] = deque()
    for turn in turns:
        if turn.role == "tool":
            call = next((w for w in waiting if w.tool_calls[0].id == turn.tool_call_id), None)
            if call:
                waiting.remove(call)
                serial.append(call)
            serial.append(turn)
            continue
        serial += waiting  # Calls that got no result.
        waiting = deque(
            replace(turn, content="" if index else turn.content, tool_calls=(call,))
            for index, call in enumerate(turn.tool_calls)
        )
        if not waiting:
            serial.append(turn)
    return [*serial, *waiting]


def _text_before_calls(turns: Sequence[Message]) -> list[Message]:
    apart = []
    for turn in turns:
        if turn.content and turn.tool_calls:
            apart += [replace(turn, tool_calls=()), replace(turn, content="")]
        else:
            apart.append(turn)
    return apart


def _system_first(turns: Sequence[Message]) -> list[Message]:
    instructions = [turn for turn in turns if turn.role in _INSTRUCTING]
    others = [turn for turn in turns if turn.role not in _INSTRUCTING]
    return [reduce(_joined, instructions), *others] if instructions else others


def _user_first(turns: list[Message]) -> list[Message]:
    first = next((i for i, turn in enumerate(turns) if turn.role not in _INSTRUCTING), len(turns))
    if first < len(turns) and turns[first].role == "user":
        return turns
    return [*turns[:first], Message("user", ""), *turns[first:]]


def _alternate(turns: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for turn in turns:
        if merged and (merged[-1].role, turn.role) == ("tool", "user"):
            merged += [Message("assistant", ""), turn]
        elif merged and merged[-1].role == turn.role != "tool" and not merged[-1].tool_calls:
            merged[-1] = _joined(merged[-1], turn)
        else:
            merged.append(turn)
    return merged


def _joined(first: Message, second: Message) -> Message:
    joined = second.after(first.content + ("\n\n" if first.content and second.content else ""))
    return replace(joined, images=first.images + joined.images)
