"""Encodes the parts of a reply that chat and completions share."""

import time
from typing import Any, ClassVar

from llmserve.api.encoding import encode_json, new_id, sse
from llmserve.api.openai.errors import error_body
from llmserve.api.openai.fields import GenerationBody
from llmserve.api.openai.token_details import TokenDetails
from llmserve.decoding.events import Event, OutputTokens, PromptTokens, Usage
from llmserve.protocol.errors import ServingError
from llmserve.tokenization.vocabulary import Vocabulary

_DONE = b"data: [DONE]\n\n"


class ChunkEncoder:
    """Streams a chunk for each event, then the usage if it was asked for, then `[DONE]`."""

    is_prompt_in_choice: ClassVar[bool]
    """A completion has a prompt for each choice, and a chat has one for the whole reply."""

    def __init__(
        self, body: GenerationBody, vocabulary: Vocabulary, id_prefix: str, kind: str, **extra: Any
    ) -> None:
        now = int(time.time())
        self._head = {"id": new_id(id_prefix), "object": kind, "created": now, "model": body.model}
        self._include_usage = body.stream_options.include_usage
        self._has_continuous_usage = body.has_continuous_usage
        self._extra = extra
        self.details: TokenDetails | None = None
        if body.reports_tokens:
            ids, top = body.return_token_ids, body.prompt_logprobs
            self.details = TokenDetails(vocabulary, has_ids=ids, top_logprobs=top)
        # Chunks differ only in their choice, so the rest is encoded once.
        self._chunk_start = b"data: " + encode_json(self._head | extra)[:-1] + b',"choices":['

    def chunk(self, choice: dict[str, Any]) -> bytes:
        if not self.details:
            return self._chunk_start + encode_json(choice) + b"]}\n\n"
        chunk = self._body_of([choice]) | self._extra
        if self._has_continuous_usage:
            chunk["usage"] = usage_body(self.details.usage(choice["index"]))
        return sse(chunk)

    def reply(
        self, choices: list[dict[str, Any]], events: list[Event], usage: Usage
    ) -> dict[str, Any]:
        """Returns an unstreamed reply with these `choices`, which were folded from `events`."""
        if self.details:
            for event in events:
                if isinstance(event, PromptTokens | OutputTokens):
                    self.details.add(event)
        return self._body_of(choices) | {"usage": usage_body(usage)}

    def end(self, usage: Usage) -> bytes:
        return sse(self.reply([], [], usage)) + _DONE if self._include_usage else _DONE

    def error(self, error: ServingError) -> bytes:
        return sse(error_body(error))

    def _body_of(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        body = self._head | {"choices": choices}
        if self.details:
            for choice in choices:
                choice |= self.details.take_output_fields(index := choice["index"])
                if self.is_prompt_in_choice:
                    choice |= self.details.take_prompt_fields(index)
                elif index == 0:
                    body |= self.details.take_prompt_fields(index)
        return body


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
