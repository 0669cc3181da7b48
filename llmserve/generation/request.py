"""What an engine is asked to do. By here, every default is resolved and every range checked."""

from typing import Literal

from msgspec import Struct

# Below this, dividing logits by the temperature overflows; the limit is greedy decoding anyway.
_LOWEST_TEMPERATURE = 1e-5


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to pick each token. The names and their meanings are vLLM's."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature < _LOWEST_TEMPERATURE or self.top_p == 0 or self.top_k == 1


class Image(Struct, frozen=True):
    data: bytes
    low_detail: bool = False


class Guide(Struct, frozen=True):
    """One plain constraint on a whole reply, for engines that cannot read our grammars."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    """A schema or a list of choices as JSON text, a pattern, or a grammar in GBNF."""


class Origin(Struct, frozen=True, array_like=True):
    """The client's request, for logs and traces."""

    request_id: str = "none"
    traceparent: str | None = None


class Request(Struct, frozen=True, omit_defaults=True):
    """One sequence to generate."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    logprobs: int | None = None
    """Score each new token, along with this many of the likeliest alternatives."""
    score_prompt: bool = False
    """Score the prompt's tokens in the same way."""
    images: tuple[Image, ...] = ()
    """One for each image token in the prompt. Only the engine knows how far they expand."""
    fit_context: bool = False
    """If they leave no room for `max_tokens`, generate fewer rather than fail."""
    adapter: str | None = None
    embed: bool = False
    """Answer with the prompt's embedding, and no tokens."""
    text: str | None = None
    """For a backend that takes text: what it will encode to `prompt`."""
    guide: Guide | None = None
    special_tokens: bool = False
    """The reply has markers among the special tokens, which text usually leaves out."""
    origin: Origin = Origin()
    candidates: list[int] | None = None
    """Score just these as the next token, in place of the likeliest."""
    beam_width: int | None = None
    """For a backend with a beam search of its own."""
    length_penalty: float = 0

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or self.guide)


def conflict_in(request: Request) -> tuple[str, str] | None:
    """A field that cannot be honoured beside the others, and why."""
    if request.sampling.min_tokens > request.max_tokens:
        return "min_tokens", f"it is above the limit of {request.max_tokens} tokens"
    for name in ("min_tokens", "ignore_eos"):
        if request.is_constrained and getattr(request.sampling, name):
            return name, "with a constraint or tools, the grammar decides where a reply ends"
    return None
