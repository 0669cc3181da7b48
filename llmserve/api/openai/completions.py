"""/v1/completions."""

import time
from collections import Counter
from typing import Annotated, Any, ClassVar

from pydantic import Field

from llmserve.api.encoding import ChunkEncoder, Encoder, new_id, token_text, usage_body
from llmserve.api.openai.fields import GenerationBody
from llmserve.api.parsing import Integer
from llmserve.decoding.events import Event, Finish, Text, TokenLogprob, Usage, fold
from llmserve.inference.job import Job, prepare_completion
from llmserve.protocol.errors import Unsupported
from llmserve.retrieval.beam_runner import MAX_BEAM_WIDTH
from llmserve.routing.text_model import TextModel

DEFAULT_MAX_TOKENS = 16

_SOME = Field(min_length=1, fail_fast=True)
_Tokens = Annotated[list[int], _SOME]
Prompts = str | _Tokens | Annotated[list[str], _SOME] | Annotated[list[_Tokens], _SOME]


def as_batch(prompts: Any) -> list[str | list[int]]:
    is_one = isinstance(prompts, str) or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts


class CompletionBody(GenerationBody):
    only_as: ClassVar = {"best_of": (1,), "suffix": ("",)}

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
            default_max_tokens=DEFAULT_MAX_TOKENS,
            logprobs=self.logprobs,
            echo=self.echo,
        )
        return prepare_completion(model, as_batch(self.prompt), options), CompletionEncoder(self)


class CompletionEncoder(ChunkEncoder):
    def __init__(self, body: CompletionBody) -> None:
        self._scored = body.logprobs is not None
        self._characters: Counter[int] = Counter()
        envelope = {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        super().__init__(envelope, body.stream_options.include_usage)

    def whole(self, events: list[Event], usage: Usage) -> dict[str, Any]:
        encoded = [
            self._choice(index, choice.text, choice.logprobs, choice.reason)
            for index, choice in enumerate(fold(events))
        ]
        return self._envelope | {"choices": encoded, "usage": usage_body(usage)}

    def opening(self) -> bytes:
        return b""

    def event(self, event: Event) -> bytes:
        if isinstance(event, Finish):
            return self.chunk(self._choice(event.choice, "", [], event.reason))
        assert isinstance(event, Text), "a completion has neither thoughts nor calls"
        return self.chunk(self._choice(event.choice, event.text, event.logprobs or [], None))

    def _choice(
        self, index: int, text: str, scores: list[TokenLogprob], reason: str | None
    ) -> dict[str, Any]:
        logprobs = self._logprobs(index, scores) if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, index: int, scores: list[TokenLogprob]) -> dict[str, Any]:
        offsets = []
        for score in scores:
            offsets.append(self._characters[index])
            # Every byte of UTF-8 but a continuation byte starts a character.
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in score.piece)
        return {
            "tokens": [token_text(score.piece) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_top_logprobs(score) for score in scores],
            "text_offset": offsets,
        }


def _top_logprobs(score: TokenLogprob) -> dict[str, float] | None:
    if score.logprob is None:
        return None
    return {
        token_text(piece): p for piece, p in [*score.top_logprobs, (score.piece, score.logprob)]
    }
