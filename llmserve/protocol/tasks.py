"""Defines the tasks that an engine can be given, with defaults resolved and ranges checked."""

from typing import Literal

from msgspec import Struct

# Below this, dividing logits by the temperature overflows; the limit is greedy decoding anyway.
_LOWEST_TEMPERATURE = 1e-5

MAX_IMAGES = 16

# A client may set each of these within its range, and a model's files may give it a default.
SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Says how to pick each token. The names and their meanings are vLLM's."""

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
    """Constrains a whole reply, for engines that cannot read llmserve's Lark grammars."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    """This is a schema or a list of choices as JSON text, a pattern, or a grammar in GBNF."""


class Origin(Struct, frozen=True, array_like=True):
    """Identifies the client's request, for logs and traces."""

    request_id: str = "none"
    traceparent: str | None = None


class _Task(Struct, frozen=True, omit_defaults=True, kw_only=True, tag=True):
    adapter: str | None = None
    origin: Origin = Origin()


class Generate(
    _Task,
    frozen=True,
    # Frontends and replicas of different releases talk to each other, so wire names never change.
    rename={"prompt_logprobs": "score_prompt", "logprob_token_ids": "candidates"},
):
    """Asks for one sequence that continues the prompt."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    grammar: str | None = None
    """The grammar is in llguidance's Lark dialect."""
    logprobs: int | None = None
    """If this is set, each token comes with its log probability and this many alternatives."""
    logprob_token_ids: list[int] | None = None
    """If these are set, they are the alternatives, in place of the most probable tokens."""
    prompt_logprobs: bool = False
    images: tuple[Image, ...] = ()
    """Each image token in the prompt has one. Only the engine knows how far they expand."""
    fit_context: bool = False
    """If the images leave no room for `max_tokens`, the engine generates fewer tokens."""
    priority: int = 0
    """The engine schedules lower values first."""
    cache_salt: str | None = None
    """Only tasks with the same salt share the prefix cache."""
    stop_token_ids: tuple[int, ...] = ()
    """These end the sequence as an end token does, and do so even with `ignore_eos`."""
    allowed_token_ids: tuple[int, ...] = ()
    """If there are any, only these tokens are sampled."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """A token is not sampled if the generated tokens would then end in one of these."""

    # Only backends other than llmserve's own read the rest.
    text: str | None = None
    """A backend that takes no token ids is sent this text, which it will encode to `prompt`."""
    guide: Guide | None = None
    special_tokens: bool = False
    """The reply's text must keep special tokens, because some of them are markers to parse."""

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or self.guide)

    def stop_tokens(self, end_tokens: list[int]) -> list[int]:
        """Returns the tokens that end this sequence, given the model's end tokens."""
        return [*self.stop_token_ids, *(() if self.sampling.ignore_eos else end_tokens)]


class Embed(_Task, frozen=True):
    """Asks for the prompt's embedding."""

    prompt: list[int]


class Score(_Task, frozen=True):
    """Asks for a classifier's logits, for one text or for a query and a document."""

    prompt: list[int]
    segment_ids: bytes
    """Each token has one byte. In BERT's pairs, it is 0 in the query and 1 in the document."""


class BeamSearch(_Task, frozen=True):
    """Asks for a whole beam search, from a backend that has one of its own."""

    prompt: list[int]
    max_tokens: int
    width: int
    length_penalty: float
    sampling: Sampling


Task = Generate | Embed | Score | BeamSearch
