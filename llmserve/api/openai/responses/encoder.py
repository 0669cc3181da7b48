"""Events as a response's output items. The unstreamed reply is where the stream would end up."""

import itertools
import time
from collections.abc import Mapping
from typing import Any, assert_never

from llmserve.api.encoding import new_id, sse
from llmserve.api.errors import error_body
from llmserve.decoding.events import CallDelta, CallStart, Event, Finish, Reasoning, Text, Usage
from llmserve.protocol.errors import ServingError

_Json = dict[str, Any]


class ResponseEncoder:
    def __init__(self, settings: _Json, call_names: Mapping[str, dict[str, str]]) -> None:
        self._call_names = call_names
        self._items: list[_Json] = []
        self._response: _Json = settings | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
        }
        self._open: _Json | None = None
        self._written: list[str] = []
        self._numbers = itertools.count()

    def whole(self, events: list[Event], usage: Usage) -> _Json:
        for event in events:
            self.event(event)
        self.closing(usage)
        return self._response

    def opening(self) -> bytes:
        return self._about_response("created") + self._about_response("in_progress")

    def event(self, event: Event) -> bytes:
        match event:
            case Text():
                return self._continue("message") + self._write(event.text)
            case Reasoning():
                return self._continue("reasoning") + self._write(event.text)
            case CallStart():
                call = {"call_id": event.id, "arguments": "", **self._call_names[event.name]}
                return self._begin("function_call", call)
            case CallDelta():
                return self._write(event.arguments)
            case Finish():
                status = "incomplete" if event.reason == "length" else "completed"
                self._response["status"] = status
                # Even a reply with nothing in it is a message.
                return (b"" if self._items else self._continue("message")) + self._end(status)
            case _:
                assert_never(event)

    def closing(self, usage: Usage) -> bytes:
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._response["status"] == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        return self._about_response(self._response["status"])

    def failure(self, error: ServingError) -> bytes:
        if self._open:  # It is never announced as done: agents act on that.
            self._open["status"] = "incomplete"
        failure = {"code": "server_error", "message": error.message}
        self._response |= {"status": "failed", "error": failure}
        # SDKs raise on a top-level `error`; without it, a failure would pass for the stream's end.
        return self._sse("failed", response=self._response, **error_body(error))

    def _continue(self, kind: str) -> bytes:
        if self._open and self._open["type"] == kind:
            return b""
        fields: _Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        begun = self._begin(kind, {**fields, "content": []})
        return begun + self._about_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _begin(self, kind: str, fields: _Json) -> bytes:
        ended = self._end("completed")
        prefix = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_"}[kind]
        self._open = {"id": new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self._items.append(self._open)
        return ended + self._about_output("added")

    def _write(self, text: str) -> bytes:
        self._written.append(text)
        return self._about_text("delta", delta=text)

    def _end(self, status: str) -> bytes:
        if not (item := self._open):
            return b""
        text = "".join(self._written)
        if item["type"] == "function_call":
            item["arguments"] = text
            done = self._about_text("done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(item["type"], text)]
            done = self._about_text("done", text=text)
            done += self._about_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._open, self._written = None, []
        return done + self._about_output("done")

    def _about_text(self, stage: str, **fields: Any) -> bytes:
        match self._items[-1]["type"]:
            case "message":
                return self._about_item(
                    f"output_text.{stage}", content_index=0, logprobs=[], **fields
                )
            case "reasoning":
                return self._about_item(f"reasoning_text.{stage}", content_index=0, **fields)
            case _:
                return self._about_item(f"function_call_arguments.{stage}", **fields)

    def _about_item(self, kind: str, **fields: Any) -> bytes:
        return self._sse(
            kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields
        )

    def _about_output(self, stage: str) -> bytes:
        return self._sse(
            f"output_item.{stage}", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _about_response(self, stage: str) -> bytes:
        return self._sse(stage, response=self._response)

    def _sse(self, kind: str, **fields: Any) -> bytes:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\n".encode() + sse(data)


def _part(kind: str, text: str) -> _Json:
    if kind == "message":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
