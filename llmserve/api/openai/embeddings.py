"""/v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from llmserve.api.openai.completions import Prompts, as_batch
from llmserve.api.openai.fields import INERT
from llmserve.api.parsing import Integer, ModelBody
from llmserve.inference.embedding import prepare_embedding
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Embed
from llmserve.routing.text_model import TextModel

_MOST_INPUTS = 2048


class EmbeddingBody(ModelBody):
    inert: ClassVar = INERT

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None

    def prepare(self, model: TextModel) -> list[Embed]:
        inputs = as_batch(self.input)
        if len(inputs) > _MOST_INPUTS:
            message = f"'input' has {len(inputs)} items, above the limit of {_MOST_INPUTS}."
            raise InvalidRequest(message, param="input")
        return prepare_embedding(model, inputs, self.dimensions)

    def reply(self, vectors: Sequence[NDArray[np.float32]], tokens: int) -> dict[str, Any]:
        def encoded(vector: NDArray[np.float32]) -> Any:
            if self.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.model, "data": data, "usage": usage}
