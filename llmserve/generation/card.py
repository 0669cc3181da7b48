"""What a backend declares about its model, so that requests are checked before they are sent."""

import zlib
from typing import Literal, get_args

from msgspec import Struct

from llmserve.generation.request import Request, Sampling

Feature = Literal["grammar", "logprobs", "prompt_logprobs", "logit_bias", "penalties"]
ALL_FEATURES: frozenset[Feature] = frozenset(get_args(Feature))


class TokenizerCard(Struct, frozen=True):
    """The engine's own tokenizer. It travels whole, so the two sides cannot disagree on an id."""

    compressed_json: bytes
    special_tokens: dict[str, str]
    """By the names that templates use, such as `bos_token`."""
    chat_template: str | None

    @property
    def json(self) -> str:
        return zlib.decompress(self.compressed_json).decode()


class ModelCard(Struct, frozen=True):
    names: list[str]
    engine: str
    context_length: int
    vocab_size: int
    end_tokens: list[int]
    defaults: Sampling
    features: frozenset[Feature]
    tokenizer: TokenizerCard
    adapters: tuple[str, ...] = ()
    takes_images: bool = False
    embedding_size: int | None = None
    """Set if the model embeds text instead of continuing it."""


def unsupported_field(request: Request, card: ModelCard) -> str | None:
    """The first field of `request` that needs a feature which the model lacks."""
    sampling = request.sampling
    needs: list[tuple[str, bool, Feature]] = [
        ("structured_outputs", request.grammar is not None, "grammar"),
        ("logprobs", request.logprobs is not None, "logprobs"),
        ("echo", request.score_prompt, "prompt_logprobs"),
        ("logit_bias", bool(sampling.logit_bias), "logit_bias"),
        ("repetition_penalty", sampling.repetition_penalty != 1, "penalties"),
        ("presence_penalty", sampling.presence_penalty != 0, "penalties"),
        ("frequency_penalty", sampling.frequency_penalty != 0, "penalties"),
    ]
    return next((name for name, used, need in needs if used and need not in card.features), None)
