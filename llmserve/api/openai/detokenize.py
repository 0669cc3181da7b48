"""Serves /detokenize, as vLLM defines it."""

import asyncio
from typing import Annotated

from pydantic import Field

from llmserve.api.handler import RequestHandler
from llmserve.api.parsing import ModelBody
from llmserve.inference.prompts import check_token_ids
from llmserve.routing.text_model import TextModel


class DetokenizeBody(ModelBody):
    tokens: Annotated[list[int], Field(fail_fast=True)]

    def decode(self, model: TextModel) -> str:
        check_token_ids(model, self.tokens, "tokens")
        return model.vocabulary.decode(self.tokens)


async def detokenize(handler: RequestHandler, body: DetokenizeBody, model: TextModel) -> None:
    await handler.send_json({"prompt": await asyncio.to_thread(body.decode, model)})
