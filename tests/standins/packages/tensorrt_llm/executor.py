"""Holds what a client gets back: results, which a thread feeds through the event loop."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class RequestError(RuntimeError):
    pass


class LoRARequest(NamedTuple):
    lora_name: str
    lora_int_id: int
    lora_path: str


class Logprob(NamedTuple):
    logprob: float
    rank: int


@dataclass
class CompletionOutput:
    """Trap: a result has one output, which grows. It is not a delta."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    generation_logits: Any = None


class RequestOutput:
    def __init__(self):
        self.outputs = [CompletionOutput()]
        self.cached_tokens = 0
        self.finished = False
        self.is_aborted = False
        self._loop = asyncio.get_running_loop()
        self._responses = asyncio.Queue()

    def abort(self):
        """Trap: nothing else stops a request, not even cancelling the task that reads it."""
        self.is_aborted = True

    def put(self, response):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        if isinstance(response := await self._responses.get(), Exception):
            raise response
        self.outputs[0], self.cached_tokens = response
        self.finished = self.outputs[0].finish_reason is not None
        return self

    def __await__(self):
        async def whole():
            async for _ in self:
                pass
            return self

        return whole().__await__()
