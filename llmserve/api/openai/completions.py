"""Serves /v1/completions, by sampling or by beam search."""

import asyncio
from collections import Counter
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmserve.api.encoding import Encoder
from llmserve.api.handler import RequestHandler
from llmserve.api.inference import generate
from llmserve.api.openai.chunks import ChunkEncoder, token_text
from llmserve.api.openai.fields import GenerationBody, Prompts, StreamOptions, as_batch
from llmserve.api.openai.formats import TextFormat
from llmserve.api.parsing import Integer
from llmserve.decoding.events import (
    Event,
    Finish,
    OutputTokens,
    PromptTokens,
    Text,
    TokenLogprob,
    Usage,
    fold,
)
from llmserve.inference.job import GenerationOptions, Job, prepare_completion
from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Sampling
from llmserve.retrieval.beam_runner import MAX_BEAM_WIDTH, BeamRun, check_width
from llmserve.retrieval.beam_search import Search
from llmserve.routing.text_model import TextModel
from llmserve.tokenization.detokenizer import Detokenizer
from llmserve.tokenization.vocabulary import Vocabulary

_DEFAULT_MAX_TOKENS = 16
_BEAM_FIELDS = {"model", "prompt", "max_tokens", "n", "beam_width", "length_penalty", "seed"}
# Clients send these values by default, so a beam search accepts them.
_BEAM_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "logprobs": (),
    "prompt_logprobs": (),
    "add_special_tokens": (True,),
    "skip_special_tokens": (True,),
    "response_format": (TextFormat(type="text"),),
    "stream_options": (StreamOptions(),),
}


class CompletionBody(GenerationBody):
    no_op_values: ClassVar = GenerationBody.no_op_values | {"best_of": (1,), "suffix": ("",)}

    prompt: Prompts
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    beam_width: Annotated[Integer, Field(ge=1, le=MAX_BEAM_WIDTH)] | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1

    def prepare(self, model: TextModel) -> tuple[Job, Encoder]:
        if self.length_penalty != 1:
            raise Unsupported("length_penalty", "it needs a 'beam_width'")
        options = self.options(
            max_tokens=self.max_tokens,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            logprobs=self.logprobs,
            echo=self.echo,
        )
        job = prepare_completion(model, as_batch(self.prompt), options)
        return job, CompletionEncoder(self, model.vocabulary)


async def complete(handler: RequestHandler, body: CompletionBody, model: TextModel) -> None:
    await (_beam_search if body.beam_width else generate)(handler, body, model)


class CompletionEncoder(ChunkEncoder):
    is_prompt_in_choice = True

    def __init__(self, body: CompletionBody, vocabulary: Vocabulary) -> None:
        self._has_logprobs = body.logprobs is not None
        self._characters: Counter[int] = Counter()
        super().__init__(body, vocabulary, "cmpl-", "text_completion")

    def full_reply(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        choices = [
            self._choice(index, choice.text, choice.logprobs, choice.reason)
            for index, choice in enumerate(fold(events))
        ]
        return self.reply(choices, events, usage)

    def start(self, usage: Usage) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        if isinstance(event, Finish):
            return self.chunk(self._choice(event.choice, "", [], event.reason))
        if self.details and isinstance(event, PromptTokens | OutputTokens):
            self.details.add(event)
            return b""
        assert isinstance(event, Text), "a completion has neither reasoning nor tool calls"
        return self.chunk(self._choice(event.choice, event.text, event.logprobs or [], None))

    def _choice(
        self, index: int, text: str, tokens: list[TokenLogprob], reason: str | None
    ) -> dict[str, Any]:
        logprobs = self._logprobs(index, tokens) if self._has_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, tokens: list[TokenLogprob]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._characters[index])
            # Every byte of UTF-8 but a continuation byte starts a character.
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in token.piece)
        return {
            "tokens": [token_text(token.piece) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }


def _top_logprobs(token: TokenLogprob) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    candidates = [*token.top_logprobs, (token.piece, token.logprob)]
    return {token_text(piece): logprob for piece, logprob in candidates}


async def _beam_search(handler: RequestHandler, body: CompletionBody, model: TextModel) -> None:
    assert body.beam_width
    _check_beam_fields(body, body.beam_width)
    check_width(model, body.beam_width, confined=False)
    options = GenerationOptions(max_tokens=body.max_tokens, default_max_tokens=_DEFAULT_MAX_TOKENS)
    job = await asyncio.to_thread(prepare_completion, model, as_batch(body.prompt), options)

    events: list[Event] = []
    scores: list[float] = []
    usage, ends = Usage(0, 0), model.card.end_tokens
    for task in job.tasks:
        plan = Search(body.beam_width, task.max_tokens, ends, body.length_penalty)
        run = BeamRun(model, task.prompt, plan, handler.record.origin, handler.meter.add_tokens)
        beams = await run.beams()
        usage.prompt_tokens += len(task.prompt)
        for beam in beams[: body.n]:
            detokenizer = Detokenizer(model.vocabulary)
            text = "".join(map(detokenizer.feed, beam.tokens)) + detokenizer.flush()
            events.append(Text(len(scores), text))
            events.append(Finish(len(scores), "stop" if beam.tokens[-1] in ends else "length"))
            scores.append(beam.score)
            usage.completion_tokens += len(beam.tokens)
    reply = CompletionEncoder(body, model.vocabulary).full_reply(events, usage)
    for choice, score in zip(reply["choices"], scores, strict=True):
        choice["score"] = score
    await handler.send_json(reply)


def _check_beam_fields(body: CompletionBody, width: int) -> None:
    for name in sorted(body.model_fields_set - _BEAM_FIELDS):
        value, no_ops = getattr(body, name), _BEAM_NO_OP_VALUES.get(name)
        if value if no_ops is None else value not in no_ops:
            if name in Sampling.__struct_fields__:
                raise Unsupported(
                    name, "a beam search ranks whole replies by their raw probability"
                )
            raise Unsupported(name, "it cannot be combined with 'beam_width'")
    if body.n > width:
        raise Unsupported("n", "it is above 'beam_width'")
    if body.max_tokens == 0:
        raise Unsupported("max_tokens", "a beam search needs at least one token")
