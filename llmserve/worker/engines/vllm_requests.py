"""Adds requests to vLLM, and emits each step's outputs from vLLM's own output loop.

`AsyncLLM.generate` would give each request an output object, a queue and a task to wake at every
step, only for the step to be joined up again into one frame. An exception in vLLM's loop would end
every request, so none may escape from here.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.worker.engines.base import in_background


class Translation(NamedTuple):
    """Translates between one task and vLLM."""

    prepare: Callable[[], Awaitable[dict[str, Any]]]
    """Returns the arguments of `AsyncLLM.add_request`."""
    to_delta: Callable[[Any, bool], Delta]
    """Takes one of vLLM's outputs, and whether that is the request's first."""
    to_failure: Callable[[Exception], Delta]
    has_logprobs: bool


class Requests:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._decoding: dict[str, _Request] = {}
        """These requests have had their first output, and need only token ids until their last."""
        self._processor = processor = llm.output_processor
        self._process_outputs = processor.process_outputs
        processor.process_outputs = self._take_step
        # vLLM's loop ends after this call. Its own error might pass for the fault of a request.
        propagate_error = processor.propagate_error
        processor.propagate_error = lambda _: propagate_error(EngineDeadError())

    def start(self, translation: Translation, emit: Emit) -> Cancel:
        needs_outputs = translation.has_logprobs or self._processor.stream_interval > 1
        # A request that needs every output enters itself in a table that nothing reads.
        return _Request(
            self._llm, translation, emit, {} if needs_outputs else self._decoding
        ).cancel

    def _take_step(self, outputs: list[Any], timestamp: float, stats: Any, **rest: Any) -> Any:
        """Leaves first and last outputs to vLLM. For the rest, it only updates vLLM's metrics."""
        states, update = self._processor.request_states, self._processor._update_stats_from_output
        others = []
        for output in outputs:
            request = self._decoding.get(output.request_id)
            if request and output.finish_reason is None and output.new_token_ids:
                update(states[output.request_id], output, timestamp, stats)
                try:
                    request.emit(Delta(output.new_token_ids))
                except Exception as error:
                    request.fail(error)
            else:
                others.append(output)
        return self._process_outputs(others, timestamp, stats, **rest)


class _Request:
    """Takes the place of vLLM's queue for one request."""

    def __init__(
        self, llm: AsyncLLM, translation: Translation, emit: Emit, decoding: dict[str, "_Request"]
    ) -> None:
        self.emit = emit
        self._llm, self._translation, self._decoding = llm, translation, decoding
        self._id = ""
        self._is_first, self._has_ended = True, False
        self._preparing: asyncio.Task[None] | None = in_background(self._add())

    def put(self, output: Any) -> None:
        if isinstance(output, Exception):
            self.fail(output)
        elif not self._has_ended:
            try:
                self._deliver(self._translation.to_delta(output, self._is_first))
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self._has_ended:
            self.cancel()
            with contextlib.suppress(Exception):  # `emit` may be what has failed.
                self.emit(self._translation.to_failure(error))

    def cancel(self) -> None:
        if not self._has_ended:
            self._end()
            if self._preparing:
                self._preparing.cancel()
            self._abort()

    async def _add(self) -> None:
        try:
            arguments = await self._translation.prepare()
            self._preparing = None  # If it were cancelled from here on, it could not be aborted.
            queue = await self._llm.add_request(**arguments)
            self._id = queue.request_id
            if state := self._llm.output_processor.request_states.get(self._id):
                state.queue = self
            if self._has_ended:
                self._abort()
            elif early := queue.get_nowait():
                self.put(early)
        except Exception as error:
            self._preparing = None
            self.fail(error)

    def _deliver(self, delta: Delta) -> None:
        self._is_first = False
        self.emit(delta)
        if delta.failure:
            self.cancel()
        elif delta.finish:
            self._end()
        elif not self._has_ended:
            self._decoding[self._id] = self

    def _end(self) -> None:
        self._has_ended = True
        self._decoding.pop(self._id, None)

    def _abort(self) -> None:
        if self._id and not self._llm.errored:
            in_background(self._llm.abort(self._id, internal=True))
