"""/v1/completions with a `beam_width`."""

import asyncio

from llmserve.api.handler import RequestHandler
from llmserve.api.openai.completions import (
    DEFAULT_MAX_TOKENS,
    CompletionBody,
    CompletionEncoder,
    as_batch,
)
from llmserve.api.openai.fields import StreamOptions
from llmserve.api.openai.formats import TextFormat
from llmserve.decoding.events import Event, Finish, Text, Usage
from llmserve.inference.job import GenerationOptions, prepare_completion
from llmserve.protocol.errors import Unsupported
from llmserve.retrieval.beam_runner import BeamRun, check_width
from llmserve.retrieval.beam_search import Search
from llmserve.routing.text_model import TextModel
from llmserve.tokenization.detokenizer import Detokenizer

_HONOURED = {"model", "prompt", "max_tokens", "n", "beam_width", "length_penalty", "seed"}
# What clients send when they mean nothing by it.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "response_format": (TextFormat(type="text"),),
    "stream_options": (StreamOptions(),),
}


async def search(handler: RequestHandler, body: CompletionBody, model: TextModel) -> None:
    assert body.beam_width
    _check(body, body.beam_width)
    check_width(model, body.beam_width, confined=False)
    options = GenerationOptions(max_tokens=body.max_tokens, default_max_tokens=DEFAULT_MAX_TOKENS)
    job = await asyncio.to_thread(prepare_completion, model, as_batch(body.prompt), options)

    events: list[Event] = []
    scores: list[float] = []
    usage, ends = Usage(0, 0), model.card.end_tokens
    for task in job.tasks:
        plan = Search(body.beam_width, task.max_tokens, ends, body.length_penalty)
        beams = await BeamRun(model, task.prompt, plan, handler.record.origin).beams()
        usage.prompt_tokens += len(task.prompt)
        for beam in beams[: body.n]:
            detokenizer = Detokenizer(model.vocabulary)
            text = "".join(map(detokenizer.feed, beam.tokens)) + detokenizer.flush()
            events.append(Text(len(scores), text))
            events.append(Finish(len(scores), "stop" if beam.tokens[-1] in ends else "length"))
            scores.append(beam.score)
            usage.completion_tokens += len(beam.tokens)
        handler.meter.used(usage.prompt_tokens, usage.completion_tokens)
    reply = CompletionEncoder(body).whole(events, usage)
    for choice, score in zip(reply["choices"], scores, strict=True):
        choice["score"] = score
    await handler.reply(reply)


def _check(body: CompletionBody, width: int) -> None:
    for name in sorted(body.model_fields_set - _HONOURED):
        value = getattr(body, name)
        is_neutral = value in _NEUTRAL[name] if name in _NEUTRAL else not value
        if not is_neutral or name == "logprobs":
            raise Unsupported(name, "a beam search ranks whole replies by their raw probability")
    if body.n > width:
        raise Unsupported("n", "it is above 'beam_width'")
    if body.max_tokens == 0:
        raise Unsupported("max_tokens", "a beam search needs at least one token")
