"""Runs one request's inputs for embedding or scoring, a few at a time, so that others get turns."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence

from msgspec.structs import replace

from llmserve.protocol.delta import Cancel, Delta
from llmserve.protocol.tasks import Embed, Origin, Score
from llmserve.routing.text_model import TextModel

MAX_INPUTS = 2048
# These are numbers of inputs and of tokens, and are enough to fill an engine's batches.
_IN_FLIGHT, _IN_FLIGHT_ON_GPU = (64, 4096), (512, 65_536)
_MIN_WIDTH = 2  # The next input waits in the engine while one runs.


def batch_width(model: TextModel, tasks: Sequence[Embed | Score]) -> int:
    """Returns how many of one request's inputs an engine may hold, which others then wait for."""
    inputs, tokens = _in_flight(model)
    mean_length = sum(len(task.prompt) for task in tasks) // len(tasks)
    return min(len(tasks), inputs, max(_MIN_WIDTH, tokens // mean_length))


async def run_batch(
    model: TextModel, tasks: Sequence[Embed | Score], origin: Origin, width: int
) -> AsyncGenerator[Delta]:
    """Yields each task's delta in order. It runs at most `width` at once, and fewer if long."""
    running: deque[tuple[asyncio.Queue[Delta], Cancel]] = deque()
    waiting = deque(tasks)
    _, room = _in_flight(model)
    try:
        for oldest in tasks:
            while waiting and len(running) < width and (room > 0 or len(running) < _MIN_WIDTH):
                task = replace(waiting.popleft(), origin=origin)
                queue: asyncio.Queue[Delta] = asyncio.Queue()
                running.append((queue, model.start(task, queue.put_nowait)))
                room -= len(task.prompt)
            yield await running[0][0].get()
            running.popleft()
            room += len(oldest.prompt)
    finally:
        for _, cancel in running:
            cancel()


def _in_flight(model: TextModel) -> tuple[int, int]:
    return _IN_FLIGHT_ON_GPU if model.card.on_gpu else _IN_FLIGHT
