"""Defines the model card, against which a task is checked before it is sent to an engine."""

import zlib
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from llmserve.protocol.errors import Unsupported
from llmserve.protocol.tasks import Embed, Generate, Sampling, Score, Task

Feature = Literal[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "min_tokens",
    "ignore_eos",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "tools",  # A real model writes the replies, so they can hold tool calls.
    "grammar",  # The engine enforces `Generate.grammar`, and so every kind of constraint.
    "guide",  # The engine enforces `Generate.guide`.
    "special_tokens",  # The engine's replies keep their special tokens.
]
ALL_FEATURES: frozenset[Feature] = frozenset(get_args(Feature))
SAMPLING_FEATURES = ALL_FEATURES.intersection(Sampling.__struct_fields__)

# These fields of `Generate` are vLLM's additions to OpenAI's API. They are not features, because a
# frontend of release 0.1 cannot read a card that has a feature unknown to it.
TOKEN_FILTERS = frozenset({"stop_token_ids", "allowed_token_ids", "bad_words"})
EXTENSIONS = TOKEN_FILTERS | {"priority", "cache_salt"}
# An engine lists this among its extensions if it keeps no prefix cache, and so needs no salt.
NO_PREFIX_CACHE = "no_prefix_cache"

_NEUTRAL = Sampling()


class TextInput(Struct, frozen=True):
    """Describes how a backend that takes text tokenizes it."""

    adds_special_tokens: bool = True
    allows_control_text: bool = False
    """If true, a message may hold a control token's text, which the backend reads as that token."""


class TokenizerCard(Struct, frozen=True):
    """Holds the engine's whole tokenizer, so that the two sides cannot disagree on an id."""

    compressed_json: bytes
    special_tokens: dict[str, str]
    """The keys are the names that templates use, such as `bos_token`."""
    chat_template: str | None
    tool_use_template: str | None = None
    """If the checkpoint has this second template, it renders the requests that have tools."""
    response_template: dict[str, Any] | None = None
    """transformers parses replies by this. It helps where the chat template shows no format."""

    def with_template(self, template: str) -> "TokenizerCard":
        """Returns a copy in which `template` renders every request, whether or not it has tools."""
        return replace(self, chat_template=template, tool_use_template=None)

    @property
    def json(self) -> str:
        return zlib.decompress(self.compressed_json).decode()


class Classifier(Struct, frozen=True):
    """Describes a sequence classifier's output. With one label, the model is a reranker too."""

    labels: tuple[str, ...]
    activation: Literal["softmax", "sigmoid", "identity"]

    @property
    def reranks(self) -> bool:
        return len(self.labels) == 1

    @property
    def capabilities(self) -> list[str]:
        return ["rerank", "classify"] if self.reranks else ["classify"]


class ModelCard(
    Struct, frozen=True, rename={"max_logprobs": "most_scores", "max_beam_width": "own_beam_width"}
):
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
    """This is set if the model does not generate. A classifier gives its number of labels."""
    text_input: TextInput | None = None
    """This is set if the backend takes no token ids."""
    on_gpu: bool = False
    max_logprobs: int = 0
    """A task may have this many `logprob_token_ids`. It is 0 if the engine takes none."""
    max_beam_width: int = 0
    """The backend can run a beam search of up to this width by itself."""
    extensions: frozenset[str] = frozenset()
    """The engine honours these of `EXTENSIONS`. A frontend skips any that it does not know."""
    image_placeholders: tuple[str, ...] = ()
    """There is one for each image that a task may have, for a template that writes none itself."""
    reasoning_parser: str | None = None
    """`model.json` names this format for the model's reasoning, which the frontend parses."""
    takes_batches: bool = False
    """It is false if the model has several instances, over which Triton spreads single tasks."""
    classifier: Classifier | None = None
    """A frontend of release 0.1 skips this, and refuses to chat because of `embedding_size`."""

    @property
    def task_type(self) -> type[Task]:
        """Returns the kind of task that llmserve's engine for this model takes."""
        if self.classifier:
            return Score
        return Embed if self.embedding_size else Generate


def check_task(task: Generate, card: ModelCard, top_logprobs_param: str = "logprobs") -> None:
    """Raises `Unsupported` for a field that the model lacks, or that conflicts with another."""
    if name := _unsupported_field(task, card):
        param = top_logprobs_param if name == "top_logprobs" else name
        raise Unsupported(param, f"the {card.engine} engine cannot honour it for this model")
    if task.priority and "priority" not in card.extensions:
        reason = "it needs llmserve's vllm engine, with 'scheduling_policy' set to 'priority'"
        raise Unsupported("priority", reason)
    for name in sorted(EXTENSIONS - card.extensions):
        if getattr(task, name):
            raise Unsupported(name, f"the {card.engine} engine cannot honour it for this model")
    if task.sampling.min_tokens > task.max_tokens:
        raise Unsupported("min_tokens", f"it is above the limit of {task.max_tokens} tokens")
    if task.is_constrained and (conflict := grammar_conflict(task)):
        raise conflict


def grammar_conflict(task: Generate) -> Unsupported | None:
    """Returns the error for a field of the task that cannot go with a grammar, if it has one."""
    if task.sampling.min_tokens or task.sampling.ignore_eos:
        param = "min_tokens" if task.sampling.min_tokens else "ignore_eos"
        return Unsupported(
            param, "with a constraint or tools, the grammar decides where a reply ends"
        )
    if task.allowed_token_ids:
        reason = "with a constraint or tools, the grammar decides which tokens are allowed"
        return Unsupported("allowed_token_ids", reason)
    return None


def _unsupported_field(task: Generate, card: ModelCard) -> str | None:
    lacking = ALL_FEATURES - card.features
    if not lacking:
        return None
    needs: list[tuple[str, object, Feature]] = [
        ("structured_outputs", task.grammar, "grammar"),
        ("structured_outputs", task.guide, "guide"),
        ("logprobs", task.logprobs is not None, "logprobs"),
        ("top_logprobs", task.logprobs, "top_logprobs"),
        ("echo", task.prompt_logprobs, "prompt_logprobs"),
        *(
            (name, getattr(task.sampling, name) != getattr(_NEUTRAL, name), name)
            for name in sorted(SAMPLING_FEATURES & lacking)
        ),
    ]
    return next((name for name, used, need in needs if used and need in lacking), None)
