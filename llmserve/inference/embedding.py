"""Embeds a batch of texts."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from itertools import islice

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmserve.inference.prompts import check_token_ids
from llmserve.protocol.delta import Cancel, Delta, error_for
from llmserve.protocol.errors import ContextExceeded, InvalidRequest, too_long
from llmserve.protocol.tasks import Embed, Origin
from llmserve.routing.text_model import TextModel

# These are numbers of inputs and of tokens, and are enough to fill an engine's batches.
_IN_FLIGHT, _IN_FLIGHT_ON_GPU = (64, 4096), (512, 65_536)


def prepare_embedding(
    model: TextModel,
    inputs: Sequence[str | list[int]],
    dimensions: int | None,
    *,
    truncate: int | None = None,
    add_special_tokens: bool = True,
) -> list[Embed]:
    size, context = model.card.embedding_size, model.card.context_length
    if size is None:
        raise InvalidRequest(f"The model {model.name!r} does not embed text.", param="model")
    if dimensions and dimensions > size:
        message = f"'dimensions' is {dimensions}, but this model has only {size}."
        raise InvalidRequest(message, param="dimensions")
    keep, tasks = context if truncate == -1 else truncate, []
    for index, given in enumerate(inputs):
        param = f"input[{index}]" if len(inputs) > 1 else "input"
        if not given:
            raise InvalidRequest(f"'{param}' is empty.", param=param)
        if isinstance(given, list):
            tokens = given[:keep]
        elif keep:
            tokens = model.vocabulary.encode_truncated(given, keep, "right", add_special_tokens)
        else:
            tokens = model.vocabulary.encode_raw(given, add_special_tokens=add_special_tokens)
        check_token_ids(model, tokens, param)
        if not 0 < len(tokens) <= context:
            message = too_long(context, f"'{param}' came to {len(tokens)} tokens")
            raise ContextExceeded(message, param=param)
        tasks.append(Embed(tokens, adapter=model.adapter))
    return tasks


def batch_width(model: TextModel, tasks: Sequence[Embed]) -> int:
    """Returns how many of one request's inputs an engine may hold, which others then wait for."""
    inputs, tokens = _IN_FLIGHT_ON_GPU if model.card.on_gpu else _IN_FLIGHT
    mean_length = sum(len(task.prompt) for task in tasks) // len(tasks)
    return min(len(tasks), inputs, max(2, tokens // mean_length))


async def embed(
    model: TextModel, tasks: Sequence[Embed], dimensions: int | None, origin: Origin, width: int
) -> AsyncGenerator[NDArray[np.float32]]:
    """Yields the vectors in order, and keeps at most `width` tasks in the engine."""
    running: deque[tuple[asyncio.Queue[Delta], Cancel]] = deque()
    waiting = iter(tasks)
    try:
        for _ in tasks:
            for task in islice(waiting, width - len(running)):
                queue: asyncio.Queue[Delta] = asyncio.Queue()
                running.append((queue, model.start(replace(task, origin=origin), queue.put_nowait)))
            yield _vector(await running[0][0].get(), dimensions)
            running.popleft()
    finally:
        for _, cancel in running:
            cancel()


def _vector(delta: Delta, dimensions: int | None) -> NDArray[np.float32]:
    if not (delta.prefill and delta.prefill.embedding):
        raise error_for(delta)
    vector = np.frombuffer(delta.prefill.embedding, "<f4")
    if dimensions and dimensions < len(vector):
        vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
    return vector
