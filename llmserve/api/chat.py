"""/v1/chat/completions."""

import time
from typing import Annotated, Any, ClassVar, assert_never

from pydantic import Field

from llmserve.api.encoding import ChunkEncoder, Encoder, new_id, token_text, usage_body
from llmserve.api.fields import INERT, GenerationBody
from llmserve.api.messages import ChatMessage
from llmserve.api.wire import Integer
from llmserve.generation.errors import InvalidRequest
from llmserve.generation.events import Choice, Event, Finish, Text, TokenScore, Usage
from llmserve.serving.job import Job, prepare_chat
from llmserve.serving.model import ServedModel

_TokenLimit = Annotated[Integer, Field(ge=1)]


class ChatBody(GenerationBody):
    inert: ClassVar = INERT | {"prediction"}
    only_as: ClassVar = {
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: _TokenLimit | None = None
    max_tokens: _TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0

    def prepare(self, model: ServedModel) -> tuple[Job, Encoder]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest(
                "'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs"
            )
        limit = self.max_completion_tokens or self.max_tokens
        if self.max_tokens not in (None, limit):
            message = "'max_tokens' and 'max_completion_tokens' disagree. Set only one."
            raise InvalidRequest(message, param="max_tokens")
        options = self.options(
            max_tokens=limit,
            max_tokens_param="max_completion_tokens"
            if self.max_completion_tokens
            else "max_tokens",
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        job = prepare_chat(model, [message.read() for message in self.messages], options)
        return job, ChatEncoder(self)


class ChatEncoder(ChunkEncoder):
    def __init__(self, body: ChatBody) -> None:
        self._body = body
        envelope = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": body.model,
        }
        super().__init__(envelope, body.stream_options.include_usage)

    def whole(self, choices: list[Choice], usage: Usage) -> dict[str, Any]:
        encoded = [
            {
                "index": index,
                "message": {"role": "assistant", "content": choice.text, "refusal": None},
                "logprobs": _logprobs(choice.scores) if self._body.logprobs else None,
                "finish_reason": choice.reason,
            }
            for index, choice in enumerate(choices)
        ]
        return self._envelope | {"choices": encoded, "usage": usage_body(usage)}

    def opening(self) -> bytes:
        role = {"role": "assistant", "content": ""}
        return b"".join(self._delta(index, role) for index in range(self._body.n))

    def event(self, event: Event) -> bytes:
        match event:
            case Text():
                logprobs = _logprobs(event.scores) if event.scores else None
                return self._delta(event.choice, {"content": event.text}, logprobs)
            case Finish():
                return self._delta(event.choice, {}, reason=event.reason)
            case _:
                assert_never(event)

    def _delta(
        self, index: int, delta: dict[str, Any], logprobs: Any = None, reason: str | None = None
    ) -> bytes:
        return self.chunk(
            {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        )


def _logprobs(scores: list[TokenScore]) -> dict[str, Any]:
    def entry(piece: bytes, logprob: float) -> dict[str, Any]:
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(score.piece, score.logprob)
        | {"top_logprobs": [entry(*other) for other in score.likeliest]}
        for score in scores
    ]
    return {"content": content, "refusal": None}
