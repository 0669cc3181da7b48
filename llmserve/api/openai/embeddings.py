"""Serves /v1/embeddings."""

import asyncio
import base64
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from llmserve.api.handler import RequestHandler
from llmserve.api.openai.fields import IGNORED_FIELDS, Prompts, as_batch
from llmserve.api.parsing import Integer, ModelBody
from llmserve.inference.embedding import embed, prepare_embedding
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Embed
from llmserve.routing.text_model import TextModel

_MAX_INPUTS = 2048


class EmbeddingBody(ModelBody):
    ignored_fields: ClassVar = IGNORED_FIELDS

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None

    def prepare(self, model: TextModel) -> list[Embed]:
        inputs = as_batch(self.input)
        if len(inputs) > _MAX_INPUTS:
            message = f"'input' has {len(inputs)} items, above the limit of {_MAX_INPUTS}."
            raise InvalidRequest(message, param="input")
        return prepare_embedding(model, inputs, self.dimensions)

    def encode(self, vector: NDArray[np.float32]) -> object:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


async def create_embeddings(handler: RequestHandler, body: EmbeddingBody, model: TextModel) -> None:
    tasks = await asyncio.to_thread(body.prepare, model)
    vectors = await embed(model, tasks, body.dimensions, handler.record.origin)
    tokens = sum(len(task.prompt) for task in tasks)
    handler.meter.used(tokens, 0)
    data = [
        {"object": "embedding", "index": index, "embedding": body.encode(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    await handler.send_json({"object": "list", "model": body.model, "data": data, "usage": usage})
