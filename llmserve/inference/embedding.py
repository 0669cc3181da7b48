"""Embeds a batch of texts."""

import asyncio
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmserve.inference.job import check_token_ids
from llmserve.protocol.delta import Delta, error_for
from llmserve.protocol.errors import ContextExceeded, InvalidRequest, too_long
from llmserve.protocol.tasks import Embed, Origin
from llmserve.routing.text_model import TextModel


def prepare_embedding(
    model: TextModel, inputs: Sequence[str | list[int]], dimensions: int | None
) -> list[Embed]:
    size, context = model.card.embedding_size, model.card.context_length
    if size is None:
        raise InvalidRequest(f"The model {model.name!r} does not embed text.", param="model")
    if dimensions and dimensions > size:
        message = f"'dimensions' is {dimensions}, but this model has only {size}."
        raise InvalidRequest(message, param="dimensions")
    tasks = []
    for index, given in enumerate(inputs):
        param = f"input[{index}]" if len(inputs) > 1 else "input"
        if not given:
            raise InvalidRequest(f"'{param}' is empty.", param=param)
        tokens = model.vocabulary.encode_raw(given) if isinstance(given, str) else given
        check_token_ids(model, tokens, param)
        if not 0 < len(tokens) <= context:
            message = too_long(context, f"'{param}' came to {len(tokens)} tokens")
            raise ContextExceeded(message, param=param)
        tasks.append(Embed(tokens, adapter=model.adapter))
    return tasks


async def embed(
    model: TextModel, tasks: Sequence[Embed], dimensions: int | None, origin: Origin
) -> list[NDArray[np.float32]]:
    queues: list[asyncio.Queue[Delta]] = [asyncio.Queue() for _ in tasks]
    pairs = zip((replace(task, origin=origin) for task in tasks), queues, strict=True)
    cancels = [model.start(task, queue.put_nowait) for task, queue in pairs]
    try:
        return [_vector(await queue.get(), dimensions) for queue in queues]
    finally:
        for cancel in cancels:
            cancel()


def _vector(delta: Delta, dimensions: int | None) -> NDArray[np.float32]:
    if not (delta.prefill and delta.prefill.embedding):
        raise error_for(delta)
    vector = np.frombuffer(delta.prefill.embedding, "<f4")
    if dimensions and dimensions < len(vector):
        vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
    return vector
