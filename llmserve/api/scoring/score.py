"""Serves vLLM's /v1/score."""

import secrets
import time
from typing import Annotated

from llmserve.api.handler import RequestHandler
from llmserve.api.scoring.common import NON_EMPTY, PairsBody, logits_for, named, usage
from llmserve.inference.scoring import prepare_pairs, sigmoid
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Score
from llmserve.routing.text_model import TextModel

_Texts = str | Annotated[list[str], NON_EMPTY] | None
# vLLM takes the two sides under any of these pairs of names.
_NAMES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


class ScoreBody(PairsBody):
    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None

    def prepare(self, model: TextModel) -> list[Score]:
        first, second = self._names()
        queries, documents = self._texts(first), named(second, self._texts(second))
        if len(queries) == 1:
            queries = queries * len(documents)
        if len(queries) != len(documents):
            message = f"'{first}' must have one text, or as many as '{second}' has."
            raise InvalidRequest(message, param=first)
        return prepare_pairs(model, queries, documents, self.limits)

    def _names(self) -> tuple[str, str]:
        given = self.model_fields_set & {name for pair in _NAMES for name in pair}
        if names := next((pair for pair in _NAMES if given == set(pair)), None):
            return names
        choices = ", or ".join(f"'{first}' and '{second}'" for first, second in _NAMES)
        raise InvalidRequest(f"Give exactly one pair of fields: {choices}.", param="queries")

    def _texts(self, name: str) -> list[str]:
        texts: str | list[str] = getattr(self, name)
        return [texts] if isinstance(texts, str) else texts


async def score_pairs(handler: RequestHandler, body: ScoreBody, model: TextModel) -> None:
    logits = (await logits_for(handler, body, model))[:, 0]
    scores = (sigmoid(logits) if body.use_activation else logits).tolist()
    await handler.send_json(
        {
            "id": f"score-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model,
            "data": [{"index": i, "object": "score", "score": s} for i, s in enumerate(scores)],
            "usage": usage(handler) | {"completion_tokens": 0},
        }
    )
