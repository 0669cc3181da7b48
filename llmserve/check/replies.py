"""Reads a server's replies, and folds a stream's chunks into one. It does no I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from llmserve.check.outcomes import Failed, excerpt

_Shape = TypeVar("_Shape")


class Error(Struct):
    message: str
    param: str | None = None
    code: str | int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int = 0


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None
    index: int | None = None


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class Chunk(Struct):
    """An unstreamed reply is read as a stream of one chunk."""

    choices: list[_Choice] = []
    usage: Usage | None = None
    error: Error | None = None

    @property
    def messages(self) -> list[_Message]:
        return [each.message or each.delta or _Message(each.text) for each in self.choices]

    @property
    def has_text(self) -> bool:
        return any(
            each.content or each.reasoning_content or each.reasoning for each in self.messages
        )


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""

    def serialise(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class Reply:
    finish_reason: str
    usage: Usage
    text_chunks: int
    content: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """Returns all that the model wrote, as a short reply may end while it is still thinking."""
        return self.reasoning + self.content


def decode(data: str | bytes, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Failed(f"The reply is not in OpenAI's format: {error}.") from error


def read_events(lines: Iterable[str]) -> Iterator[Chunk]:
    for line in lines:
        name, _, data = line.partition(":")
        if name == "data":
            if data.strip() == "[DONE]":
                return
            chunk = decode(data, Chunk)
            if chunk.error:
                raise Failed(f"The stream ended in an error: {chunk.error.message}")
            yield chunk
    raise Failed("The stream ended without [DONE].")


def fold(chunks: list[Chunk]) -> Reply:
    reasons = [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason]
    if len(reasons) != 1:
        raise Failed(f"The reply has {len(reasons)} finish reasons, and should have one.")
    if not (usage := chunks[-1].usage):
        raise Failed("The reply has no 'usage'.")
    reply = Reply(reasons[0], usage, sum(chunk.has_text for chunk in chunks))
    for message in (message for chunk in chunks for message in chunk.messages):
        reply.content += message.content or ""
        reply.reasoning += message.reasoning_content or message.reasoning or ""
        for position, part in enumerate(message.tool_calls or ()):
            call = reply.calls.setdefault(position if part.index is None else part.index, Call())
            call.id += part.id or ""
            call.name += part.function.name or ""
            call.arguments += part.function.arguments or ""
    return reply


def read_error(body: bytes) -> Error:
    """Returns the error in a body, which may be a proxy's page rather than OpenAI's object."""
    try:
        error = decode(body, Chunk).error
    except Failed:
        error = None
    return error or Error(excerpt(body.decode(errors="replace")))
