"""Serves vLLM's /classify."""

import asyncio
import secrets
import time

from msgspec import Raw

from llmserve.api.encoding import encode_json
from llmserve.api.handler import RequestHandler
from llmserve.api.openai.fields import Prompts, as_batch
from llmserve.api.scoring.common import ScoringBody, logits_for, named, usage
from llmserve.inference.scoring import Logits, activate, classifier_of, prepare_texts
from llmserve.protocol.card import Classifier
from llmserve.protocol.tasks import Score
from llmserve.routing.text_model import TextModel


class ClassifyBody(ScoringBody):
    input: Prompts
    add_special_tokens: bool = True

    def prepare(self, model: TextModel) -> list[Score]:
        return prepare_texts(
            model,
            named("input", as_batch(self.input)),
            truncate=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
        )

    def encode(self, classifier: Classifier, logits: Logits) -> list[Raw]:
        rows = activate(classifier, logits) if self.use_activation else logits
        items = (
            {
                "index": index,
                "label": classifier.labels[logits[index].argmax()],
                "probs": row.tolist(),
                "num_classes": len(row),
            }
            for index, row in enumerate(rows)
        )
        return [Raw(encode_json(item)) for item in items]


async def classify(handler: RequestHandler, body: ClassifyBody, model: TextModel) -> None:
    logits = await logits_for(handler, body, model)
    await handler.send_json(
        {
            "id": f"classify-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model,
            # A model may have thousands of labels.
            "data": await asyncio.to_thread(body.encode, classifier_of(model), logits),
            "usage": usage(handler) | {"completion_tokens": 0},
        }
    )
