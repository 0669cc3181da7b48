"""Encodes the parts of a reply that chat and completions share."""

import time
from typing import Any

from llmserve.api.encoding import encode_json, new_id, sse
from llmserve.api.openai.errors import error_body
from llmserve.api.openai.fields import GenerationBody
from llmserve.decoding.events import Usage
from llmserve.protocol.errors import ServingError

_DONE = b"data: [DONE]\n\n"


class ChunkEncoder:
    """Streams a chunk for each event, then the usage if it was asked for, then `[DONE]`."""

    def __init__(self, body: GenerationBody, id_prefix: str, kind: str, **extra: Any) -> None:
        now = int(time.time())
        self._head = {"id": new_id(id_prefix), "object": kind, "created": now, "model": body.model}
        self._include_usage = body.stream_options.include_usage
        # Chunks differ only in their choice, so the rest is encoded once.
        self._chunk_start = b"data: " + encode_json(self._head | extra)[:-1] + b',"choices":['

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return self._chunk_start + encode_json(choice) + b"]}\n\n"

    def with_usage(self, choices: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        return self._head | {"choices": choices, "usage": usage_body(usage)}

    def end(self, usage: Usage) -> bytes:
        return sse(self.with_usage([], usage)) + _DONE if self._include_usage else _DONE

    def error(self, error: ServingError) -> bytes:
        return sse(error_body(error))


def usage_body(usage: Usage) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.cached_tokens is not None:
        body["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens:
        body["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return body


def token_text(piece: bytes) -> str:
    """Returns a token's text, or OpenAI's `bytes:` notation if it holds part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
