"""Serves /v1/messages/count_tokens."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

from llmserve.api.anthropic.encoder import MessageEncoder
from llmserve.api.anthropic.request import MessagesBody
from llmserve.api.encoding import Encoder
from llmserve.api.handler import RequestHandler
from llmserve.api.inference import generate
from llmserve.decoding.events import Event, Usage
from llmserve.inference.chat import encode_chat, prepare_chat
from llmserve.inference.job import Job
from llmserve.routing.text_model import TextModel


async def count_tokens(handler: RequestHandler, body: MessagesBody, model: TextModel) -> None:
    prompt = await asyncio.to_thread(
        lambda: encode_chat(model, body.chat(model), body.options().format)
    )
    if prompt.images:
        await generate(handler, _PromptOnly(body), model)
    else:
        await handler.send_json({"input_tokens": len(prompt.tokens)})


@dataclass(frozen=True)
class _PromptOnly:
    """Has the engine read the prompt, because only it knows how many tokens an image takes."""

    body: MessagesBody
    stream: bool = False

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]:
        job = prepare_chat(model, self.body.chat(model), replace(self.body.options(), max_tokens=0))
        return job, _CountEncoder(self.body.model, 0, model.card.context_length)


class _CountEncoder(MessageEncoder):
    def full_reply(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        return {"input_tokens": usage.prompt_tokens}
