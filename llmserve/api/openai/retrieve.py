"""Serves /v1/retrieve, which finds catalogue items by beam search."""

import asyncio
import itertools
import time
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmserve.api.handler import RequestHandler
from llmserve.api.openai.chunks import usage_body
from llmserve.api.openai.fields import IGNORED_FIELDS, Temperature
from llmserve.api.parsing import Integer, ModelBody
from llmserve.decoding.events import Usage
from llmserve.inference.prompts import encode_prompt
from llmserve.protocol.errors import ContextExceeded, InvalidRequest, Unsupported, too_long
from llmserve.retrieval.beam_runner import MAX_BEAM_WIDTH, check_width
from llmserve.retrieval.beam_search import Search
from llmserve.retrieval.item_index import ItemIndex
from llmserve.retrieval.search import Retrieval
from llmserve.routing.text_model import TextModel

_DEFAULT_BEAM_WIDTH = 16
_STAGES = ("prompt_ms", "search_ms", "lookup_ms")


class RetrieveBody(ModelBody):
    ignored_fields: ClassVar = IGNORED_FIELDS

    prompt: str | None = None
    features: dict[str, Any] | None = None
    partition: str | int | None = None
    beam_width: Annotated[Integer, Field(ge=1, le=MAX_BEAM_WIDTH)] | None = None
    temperature: Temperature = 0
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] | None = None
    limit: Annotated[Integer, Field(ge=1, le=10_000)] = 100

    def encode(self, model: TextModel, index: ItemIndex) -> list[int]:
        if (self.prompt is None) == (self.features is None):
            raise InvalidRequest("Give either 'prompt' or 'features'.", param="prompt")
        if self.features is None:
            text, param = self.prompt or "", "prompt"
        elif model.catalogue and (template := model.catalogue.template):
            text, param = template.render(self.features, index.vocabulary), "features"
        else:
            raise Unsupported("features", "this model was packaged without --prompt-template")
        tokens, context = encode_prompt(model, text).tokens, model.card.context_length
        if len(tokens) + (needed := index.max_tokens) > context:
            size = f"your {param} came to {len(tokens)} tokens, and an ID can take {needed}"
            raise ContextExceeded(too_long(context, size), param=param)
        return tokens


async def retrieve(handler: RequestHandler, body: RetrieveBody, model: TextModel) -> None:
    times = [time.monotonic()]
    retrieval = Retrieval(model, None if body.partition is None else str(body.partition))
    width = body.beam_width or model.card.max_beam_width or _DEFAULT_BEAM_WIDTH
    check_width(model, width, confined=True)
    longest, ends, temperature = retrieval.index.max_tokens, model.card.end_tokens, body.temperature
    prompt = await asyncio.to_thread(body.encode, model, retrieval.index)
    times.append(time.monotonic())

    search = Search(
        width, longest, ends, 0, temperature, body.seed, keep_all_finished=not temperature
    )
    beams = await retrieval.search(prompt, search, handler.record.origin, handler.meter.add_tokens)
    times.append(time.monotonic())

    ranked, wasted = retrieval.look_up(beams, body.limit)
    times.append(time.monotonic())

    tokens = sum(len(beam.tokens) for beam in beams)
    handler.meter.retrieved(len(beams) - wasted, wasted)
    stages = (round((end - start) * 1000, 3) for start, end in itertools.pairwise(times))
    data = [item._asdict() | {"score": score} for item, score in ranked]
    reply: dict[str, Any] = {"object": "list", "model": body.model, "data": data}
    reply["timings"] = dict(zip(_STAGES, stages, strict=True))
    await handler.send_json(reply | {"usage": usage_body(Usage(len(prompt), tokens))})
