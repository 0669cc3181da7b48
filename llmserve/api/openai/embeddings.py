"""Serves /v1/embeddings."""

import asyncio
import base64
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray
from pydantic import Field

from llmserve.api.encoding import encode_json
from llmserve.api.handler import RequestHandler
from llmserve.api.openai.fields import IGNORED_FIELDS, Prompts, Truncation, as_batch
from llmserve.api.parsing import Integer, ModelBody
from llmserve.inference.batch import MAX_INPUTS, batch_width
from llmserve.inference.embedding import embed, prepare_embedding
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Embed
from llmserve.routing.text_model import TextModel


class EmbeddingBody(ModelBody):
    ignored_fields: ClassVar = IGNORED_FIELDS
    no_op_values: ClassVar = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "priority": (0,),
        "truncation_side": ("right",),
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None
    truncate_prompt_tokens: Truncation | None = None
    add_special_tokens: bool = True

    def prepare(self, model: TextModel) -> list[Embed]:
        inputs = as_batch(self.input)
        if len(inputs) > MAX_INPUTS:
            message = f"'input' has {len(inputs)} items, above the limit of {MAX_INPUTS}."
            raise InvalidRequest(message, param="input")
        return prepare_embedding(
            model,
            inputs,
            self.dimensions,
            truncate=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
        )

    def encode(self, vector: NDArray[np.float32]) -> object:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


async def create_embeddings(handler: RequestHandler, body: EmbeddingBody, model: TextModel) -> None:
    tasks = await asyncio.to_thread(body.prepare, model)
    width = handler.slot.widen(batch_width(model, tasks), 0)
    vectors = embed(model, tasks, body.dimensions, handler.record.origin, width)
    data: list[Raw] = []
    tokens = 0
    async with aclosing(vectors):
        async for vector in vectors:
            tokens += len(tasks[len(data)].prompt)
            handler.meter.used(tokens, 0)
            # All together, the vectors would take long enough to encode to stall other streams.
            item = {"object": "embedding", "index": len(data), "embedding": body.encode(vector)}
            data.append(Raw(encode_json(item)))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    await handler.send_json({"object": "list", "model": body.model, "data": data, "usage": usage})
