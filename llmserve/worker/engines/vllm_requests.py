"""Adds requests to vLLM, and emits each step's outputs from vLLM's own output loop.

`AsyncLLM.generate` would give each request an output object, a queue and a task to wake at every
step, only for the step to be joined up again into one frame.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from llmserve.protocol.delta import Cancel, Delta, Emit

_running: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


class Requests:
    def __init__(self, llm: AsyncLLM) -> None:
        self.llm = llm
        self.decoding: dict[str, Emit] = {}
        """These requests have had their first output, and need only token ids until their last."""
        self._processor = llm.output_processor
        self._process_outputs = self._processor.process_outputs
        self._processor.process_outputs = self._take_step

    def start(
        self,
        add: Callable[[], Awaitable[Any]],
        to_delta: Callable[[Any, bool], Delta],
        emit: Emit,
        *,
        has_logprobs: bool,
    ) -> Cancel:
        """Runs `add`, which returns vLLM's queue for a new request.

        `to_delta` is given each output or exception, and whether that is the request's first.
        """
        needs_outputs = has_logprobs or self._processor.stream_interval > 1
        request = _Request(self, to_delta, emit, needs_outputs)
        _in_background(request.add(add))
        return request.cancel

    def _take_step(self, outputs: list[Any], timestamp: float, stats: Any, **rest: Any) -> Any:
        """Leaves first and last outputs to vLLM. For the rest, it only updates vLLM's metrics."""
        states, update = self._processor.request_states, self._processor._update_stats_from_output
        others = []
        for output in outputs:
            emit = self.decoding.get(output.request_id)
            if emit and output.finish_reason is None and output.new_token_ids:
                update(states[output.request_id], output, timestamp, stats)
                emit(Delta(output.new_token_ids))
            else:
                others.append(output)
        return self._process_outputs(others, timestamp, stats, **rest)


class _Request:
    """Takes the place of vLLM's queue for one request."""

    def __init__(
        self,
        requests: Requests,
        to_delta: Callable[[Any, bool], Delta],
        emit: Emit,
        needs_outputs: bool,
    ) -> None:
        self._requests, self._to_delta, self._emit = requests, to_delta, emit
        self._needs_outputs = needs_outputs
        self._id: str | None = None
        self._is_first, self._has_ended = True, False

    async def add(self, add: Callable[[], Awaitable[Any]]) -> None:
        if self._has_ended:
            return
        try:
            queue = await add()
            self._id = queue.request_id
            if state := self._requests.llm.output_processor.request_states.get(self._id):
                state.queue = self
            if self._has_ended:
                self._abort()
            elif early := queue.get_nowait():
                self.put(early)
        except Exception as error:
            self.put(error)

    def put(self, output: Any) -> None:
        if self._has_ended:
            return
        delta, self._is_first = self._to_delta(output, self._is_first), False
        if delta.failure:
            self.cancel()
        elif delta.finish:
            self._end()
        elif self._id and not self._needs_outputs:
            self._requests.decoding[self._id] = self._emit
        self._emit(delta)

    def cancel(self) -> None:
        if not self._has_ended:
            self._end()
            self._abort()

    def _end(self) -> None:
        self._has_ended = True
        self._requests.decoding.pop(self._id or "", None)

    def _abort(self) -> None:
        llm = self._requests.llm
        if self._id and not llm.errored:
            _in_background(llm.abort(self._id, internal=True))


def _in_background(work: Any) -> None:
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.discard)
