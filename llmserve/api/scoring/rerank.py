"""Serves /v1/rerank, with one reply that Cohere's, Jina's and vLLM's clients can all read."""

import secrets
from typing import Annotated, Any, ClassVar

import numpy as np
from starlette.responses import Response

from llmserve.api.encoding import encode_json
from llmserve.api.handler import RequestHandler
from llmserve.api.parsing import off_loop_if_large
from llmserve.api.scoring.common import NON_EMPTY, Limit, PairsBody, logits_for, named, usage
from llmserve.inference.scoring import prepare_pairs, sigmoid
from llmserve.protocol.errors import InvalidRequest, Unsupported
from llmserve.protocol.tasks import Score
from llmserve.routing.text_model import TextModel

_Document = str | dict[str, Any]


class RerankBody(PairsBody):
    no_op_values: ClassVar = PairsBody.no_op_values | {"rank_fields": (["text"],)}

    query: str
    documents: str | Annotated[list[_Document], NON_EMPTY]
    top_n: Limit = 0
    return_documents: bool = True

    @property
    def listed(self) -> list[_Document]:
        return [self.documents] if isinstance(self.documents, str) else self.documents

    def prepare(self, model: TextModel) -> list[Score]:
        if not self.query:
            raise InvalidRequest("'query' is empty.", param="query")
        documents = named("documents", self.listed)
        texts = {param: _text_of(document, param) for param, document in documents.items()}
        return prepare_pairs(model, [self.query] * len(texts), texts, self.limits)

    def result(self, index: int, relevance: float) -> dict[str, Any]:
        result: dict[str, Any] = {"index": index, "relevance_score": relevance}
        if self.return_documents:
            document = self.listed[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result


async def rerank(handler: RequestHandler, body: RerankBody, model: TextModel) -> None:
    logits = (await logits_for(handler, body, model))[:, 0]
    scores = (sigmoid(logits) if body.use_activation else logits).tolist()
    # Logits stay apart where their sigmoids round to the same number.
    ranking = np.argsort(-logits, kind="stable").tolist()[: body.top_n or None]
    reply = {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": body.model,
        "results": [body.result(index, scores[index]) for index in ranking],
        "usage": usage(handler),
        "meta": {"tokens": {"input_tokens": handler.meter.prompt_tokens}},
    }
    encoded = await off_loop_if_large(handler.input_bytes, lambda: encode_json(reply))
    await handler.send_response(Response(encoded, media_type="application/json"))


def _text_of(document: _Document, param: str) -> str:
    if isinstance(document, str):
        return document
    if document.get("image"):
        raise Unsupported(f"{param}.image", "only text is ranked")
    if not isinstance(text := document.get("text"), str):
        message = f"'{param}' must be a string, or an object whose 'text' is a string."
        raise InvalidRequest(message, param=param)
    return text
