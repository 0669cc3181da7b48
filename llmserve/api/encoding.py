"""What a route supplies to turn the event stream into its own wire format."""

import secrets
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from llmserve.api.errors import error_body
from llmserve.decoding.events import Event, Usage
from llmserve.protocol.errors import ServingError

DONE = b"data: [DONE]\n\n"
BLANK = "____"

_encode = msgspec.json.Encoder().encode


class Encoder(Protocol):
    """Made for one reply. It is asked either for `whole`, or for the parts of a stream."""

    def whole(self, events: list[Event], usage: Usage) -> dict[str, Any]: ...

    def opening(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def closing(self, usage: Usage) -> bytes: ...

    def failure(self, error: ServingError) -> bytes: ...


class ChunkEncoder:
    """The stream that chat and completions share: chunks, then perhaps usage, then `[DONE]`."""

    def __init__(self, envelope: dict[str, Any], include_usage: bool, **constant: Any) -> None:
        self._envelope = envelope
        self._include_usage = include_usage
        # All but the choice is the same in every chunk, so it is encoded once.
        self._chunk_start = b"data: " + _encode(envelope | constant)[:-1] + b',"choices":['

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return self._chunk_start + _encode(choice) + b"]}\n\n"

    def stencil(self, choice: dict[str, Any]) -> Callable[[str], bytes]:
        """Makes the chunks that differ from this one only in the text at `BLANK`."""
        before, _, after = self.chunk(choice).rpartition(_encode(BLANK))
        return lambda text: before + _encode(text) + after

    def closing(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return DONE
        return sse(self._envelope | {"choices": [], "usage": usage_body(usage)}) + DONE

    def failure(self, error: ServingError) -> bytes:
        return sse(error_body(error))


def sse(data: dict[str, Any]) -> bytes:
    return b"data: " + _encode(data) + b"\n\n"


def usage_body(usage: Usage) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.reasoning_tokens:
        body["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return body


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def token_text(piece: bytes) -> str:
    """A token that is only part of a character is spelled as OpenAI spells it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
