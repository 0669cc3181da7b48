"""Embeds a batch of texts."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from llmserve.inference.batch import run_batch
from llmserve.inference.prompts import check_token_ids
from llmserve.protocol.delta import Delta, error_for
from llmserve.protocol.errors import ContextExceeded, InvalidRequest, too_long
from llmserve.protocol.tasks import Embed, Origin
from llmserve.routing.text_model import TextModel


def prepare_embedding(
    model: TextModel,
    inputs: Sequence[str | list[int]],
    dimensions: int | None,
    *,
    truncate: int | None = None,
    add_special_tokens: bool = True,
) -> list[Embed]:
    size, context = model.card.embedding_size, model.card.context_length
    if size is None or model.card.classifier:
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


async def embed(
    model: TextModel, tasks: Sequence[Embed], dimensions: int | None, origin: Origin, width: int
) -> AsyncGenerator[NDArray[np.float32]]:
    """Yields the vectors in order, and keeps at most `width` tasks in the engine."""
    async with aclosing(run_batch(model, tasks, origin, width)) as deltas:
        async for delta in deltas:
            yield _vector(delta, dimensions)


def _vector(delta: Delta, dimensions: int | None) -> NDArray[np.float32]:
    if not (delta.prefill and delta.prefill.embedding):
        raise error_for(delta)
    vector = np.frombuffer(delta.prefill.embedding, "<f4")
    if dimensions and dimensions < len(vector):
        vector = vector[:dimensions] / (np.linalg.norm(vector[:dimensions]) or np.float32(1))
    return vector
