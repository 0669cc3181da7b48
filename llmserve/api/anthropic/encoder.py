"""Encodes events as a message's content blocks. An unstreamed reply has the blocks that ended."""

from typing import Any, assert_never

import msgspec

from llmserve.api.anthropic.errors import error_body
from llmserve.api.anthropic.thinking import signature
from llmserve.api.encoding import new_id, sse
from llmserve.decoding.events import (
    CallDelta,
    CallStart,
    Event,
    Finish,
    OutputTokens,
    PromptTokens,
    Reasoning,
    Text,
    Usage,
)
from llmserve.protocol.errors import ServingError

_Json = dict[str, Any]


class MessageEncoder:
    """Agents run a call as soon as its block stops, so only a verified call's block ever does."""

    def __init__(
        self, model: str, max_tokens: int | None, context_length: int, omits_thinking: bool = False
    ) -> None:
        self._message = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._max_tokens, self._context_length = max_tokens, context_length
        self._omits_thinking = omits_thinking
        self._content: list[_Json] = []
        self._index = -1
        self._block: _Json = {}
        """This is the open block, if there is one."""
        self._written: list[str] = []
        self._finish = Finish(0, "length")

    def full_reply(self, events: list[Event], usage: Usage) -> _Json:
        for event in events:
            self.event(event)
        ending = {**self._stop_reason(usage), "usage": _usage(usage)}
        return {**self._message, "content": self._content, **ending}

    def start(self, usage: Usage) -> bytes:
        so_far = _usage(Usage(usage.prompt_tokens, 0, cached_tokens=usage.cached_tokens))
        empty: _Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": so_far}
        return _sse("message_start", message={**self._message, **empty})

    def event(self, event: Event) -> bytes:
        match event:
            case Text() | Reasoning():
                return self._write(event)
            case CallStart():
                call = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                return self._stop_block() + self._start_block(call)
            case CallDelta():
                self._written.append(event.arguments)
                return self._delta("input_json_delta", "partial_json", event.arguments)
            case Finish():
                self._finish = event
                if event.reason == "length" and self._block.get("type") == "tool_use":
                    self._block, self._written = {}, []  # The call was cut short.
                return self._stop_block()
            case PromptTokens() | OutputTokens():
                return b""
            case _:
                assert_never(event)

    def end(self, usage: Usage) -> bytes:
        ending = _sse("message_delta", delta=self._stop_reason(usage), usage=_usage(usage))
        return ending + _sse("message_stop")

    def error(self, error: ServingError) -> bytes:
        return b"event: error\n" + sse(error_body(error))

    def _write(self, event: Text | Reasoning) -> bytes:
        kind = "text" if isinstance(event, Text) else "thinking"
        started = b""
        if self._block.get("type") != kind:  # The decoder verifies a call before what follows it.
            fields = {"text": ""} if kind == "text" else {"thinking": "", "signature": ""}
            started = self._stop_block() + self._start_block({"type": kind, **fields})
        self._written.append(event.text)
        # Omitted thinking still sends its deltas, empty, so that a client does not time out.
        shown = "" if kind == "thinking" and self._omits_thinking else event.text
        return started + self._delta(f"{kind}_delta", kind, shown)

    def _start_block(self, block: _Json) -> bytes:
        self._block = block
        self._index += 1
        return _sse("content_block_start", index=self._index, content_block=block)

    def _stop_block(self) -> bytes:
        if not (block := self._block):
            return b""
        text, signed = "".join(self._written), b""
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = msgspec.Raw(text or "{}")  # Parsing it could round its numbers.
        else:
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": signature(omitted)}
            signed = self._delta("signature_delta", "signature", block["signature"])
        self._content.append(block)
        self._block, self._written = {}, []
        return signed + _sse("content_block_stop", index=self._index)

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        return _sse("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _stop_reason(self, usage: Usage) -> _Json:
        finish, written = self._finish, usage.completion_tokens
        if finish.reason == "stop" and finish.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[
            finish.reason
        ]
        is_full = usage.prompt_tokens + written >= self._context_length
        if finish.reason == "length" and is_full and written != self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> _Json:
    cached = usage.cached_tokens or 0
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _sse(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + sse({"type": kind, **fields})
