"""Encodes events as a response's output items. An unstreamed reply is a stream's final state."""

import itertools
import time
from collections.abc import Mapping
from typing import Any, assert_never

from llmserve.api.encoding import new_id, sse
from llmserve.api.openai.errors import error_body
from llmserve.constraints.custom_input import InputReader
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
_ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "custom_tool_call": "ctc_",
}


class ResponseEncoder:
    def __init__(self, settings: _Json, call_names: Mapping[str, dict[str, str]]) -> None:
        self._call_names = call_names
        self._items: list[_Json] = []
        self.response: _Json = settings | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
        }
        """This is the response so far. It is complete once `end` has been called."""
        self._open_item: _Json | None = None
        self._written: list[str] = []
        self._input: InputReader | None = None
        self._numbers = itertools.count()

    def full_reply(self, events: list[Event], usage: Usage) -> _Json:
        for event in events:
            self.event(event)
        self.end(usage)
        return self.response

    def start(self, usage: Usage) -> bytes:
        return self._response_event("created") + self._response_event("in_progress")

    def event(self, event: Event) -> bytes:
        match event:
            case Text():
                return self._continue("message") + self._write(event.text)
            case Reasoning():
                return self._continue("reasoning") + self._write(event.text)
            case CallStart():
                call = {"call_id": event.id, **self._call_names[event.name]}
                self._input = InputReader() if call["type"] == "custom_tool_call" else None
                return self._begin_item(call["type"], call)
            case CallDelta():
                text = self._input.feed(event.arguments) if self._input else event.arguments
                return self._write(text) if text else b""
            case Finish():
                status = "incomplete" if event.reason == "length" else "completed"
                self.response["status"] = status
                # Even a reply with nothing in it is a message.
                return (b"" if self._items else self._continue("message")) + self._end_item(status)
            case PromptTokens() | OutputTokens():
                return b""
            case _:
                assert_never(event)

    def end(self, usage: Usage) -> bytes:
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.response["status"] == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        return self._response_event(self.response["status"])

    def error(self, error: ServingError) -> bytes:
        if self._open_item:  # The item gets no `done` event, because agents would act on it.
            self._open_item["status"] = "incomplete"
        failure = {"code": "server_error", "message": error.message}
        self.response |= {"status": "failed", "error": failure}
        # SDKs raise on a top-level `error`; without it, a failure would pass for the stream's end.
        return self._sse("failed", response=self.response, **error_body(error))

    def _continue(self, kind: str) -> bytes:
        if self._open_item and self._open_item["type"] == kind:
            return b""
        fields: _Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        begun = self._begin_item(kind, {**fields, "content": []})
        return begun + self._item_event("content_part.added", content_index=0, part=_part(kind, ""))

    def _begin_item(self, kind: str, fields: _Json) -> bytes:
        ended = self._end_item("completed")
        prefix = _ID_PREFIXES[kind]
        self._open_item = {"id": new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open_item)
        return ended + self._output_event("added")

    def _write(self, text: str) -> bytes:
        self._written.append(text)
        return self._text_event("delta", delta=text)

    def _end_item(self, status: str) -> bytes:
        if not (item := self._open_item):
            return b""
        text = "".join(self._written)
        if item["type"] == "function_call":
            item["arguments"] = text
            done = self._text_event("done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            done = self._text_event("done", input=text)
        else:
            item["content"] = [part := _part(item["type"], text)]
            done = self._text_event("done", text=text)
            done += self._item_event("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._open_item, self._written = None, []
        return done + self._output_event("done")

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        kind = self._items[-1]["type"]
        if kind == "message":
            return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)
        if kind == "reasoning":
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        if kind == "custom_tool_call":
            return self._item_event(f"custom_tool_call_input.{stage}", **fields)
        return self._item_event(f"function_call_arguments.{stage}", **fields)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        index = len(self._items) - 1
        return self._sse(kind, item_id=self._items[index]["id"], output_index=index, **fields)

    def _output_event(self, stage: str) -> bytes:
        index = len(self._items) - 1
        return self._sse(f"output_item.{stage}", output_index=index, item=self._items[index])

    def _response_event(self, stage: str) -> bytes:
        return self._sse(stage, response=self.response)

    def _sse(self, kind: str, **fields: Any) -> bytes:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\n".encode() + sse(data)


def _part(kind: str, text: str) -> _Json:
    if kind == "message":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
