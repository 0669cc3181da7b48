"""Holds one version of a text model: its replicas, tokenizer and chat template."""

import asyncio
import copy
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Self

from llmserve.backends.base import Backend
from llmserve.chat.formats.choice import FormatChoice
from llmserve.chat.formats.description import OutputSpec
from llmserve.chat.formats.grammar import checked_grammar
from llmserve.chat.template import ChatTemplates, load_templates
from llmserve.constraints.compiler_pool import NotCached, isolated
from llmserve.constraints.constraint import Constraint, OutputFormat, compile_constraint
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Emit
from llmserve.protocol.tasks import Task
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.balancer import Balancer, BalancerOptions
from llmserve.routing.pool import ReplicaPool
from llmserve.tokenization.vocabulary import Vocabulary

# Two caches keep all the tools of the largest request, but only a few of the largest schemas.
_SMALL_SOURCE = 16 * 2**10
_CACHED_SMALL, _CACHED_LARGE = 1024, 32
_LARGE_SOURCE = 512 * 2**10
# Only this many beams are scored at once, so that the engine's batch has room for other requests.
_SEARCH_SLOTS, _SEARCH_SLOTS_ON_GPU = 16, 64


@dataclass(frozen=True)
class PromptOptions:
    """Holds the operator's choices about prompts and replies."""

    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    schema_in_prompt: bool = True
    exclude_tools_when_tool_choice_none: bool = False
    default_max_tokens: int | None = None
    max_tool_call_parse_bytes: int | None = None


class TextModel:
    """Building one loads a tokenizer, so it is done off the event loop."""

    def __init__(
        self, card: ModelCard, version: int, options: PromptOptions, balancing: BalancerOptions
    ) -> None:
        self.card = card
        self.name = card.names[0]
        self.version = version
        self.prompt_options = options
        self.adapter: str | None = None
        self.created = int(time.time())
        self.pool = ReplicaPool[Backend](self.name)
        self._balancer = Balancer(self.pool, card.end_tokens, balancing)
        self.vocabulary = Vocabulary(card)
        self.search_slots = asyncio.Semaphore(
            _SEARCH_SLOTS_ON_GPU if card.on_gpu else _SEARCH_SLOTS
        )
        self.catalogue: Catalogue | None = None
        compiler = partial(_compile, vocabulary=self.vocabulary)
        self._compile_small = lru_cache(_CACHED_SMALL)(compiler)
        self._compile_large = lru_cache(_CACHED_LARGE)(compiler)
        # An agent sends the same tools on every turn.
        self.grammar = lru_cache(_CACHED_LARGE)(partial(_grammar, vocabulary=self.vocabulary))
        self.templates: ChatTemplates | None = None
        if not card.embedding_size:
            self.vocabulary.for_grammars  # noqa: B018 (spares the first request the wait)
            parsers = options.tool_call_parser, options.reasoning_parser
            self.templates = load_templates(card, self.vocabulary, *parsers)

    @property
    def formats(self) -> FormatChoice | None:
        """Says how the model writes tool calls and reasoning, if it has a chat template."""
        return self.templates.for_tools.choice if self.templates else None

    @property
    def adapters(self) -> list[str]:
        """Lists the adapters that any replica serves now."""
        served = [member.adapters for member in self.pool.members] or [None]
        lists = (self.card.adapters if names is None else names for names in served)
        return list(dict.fromkeys(name for names in lists for name in names))

    @property
    def capabilities(self) -> list[str]:
        """Lists what differs between backends, for clients to look up in /v1/models."""
        if self.card.classifier:
            return self.card.classifier.capabilities
        features = frozenset() if self.card.embedding_size else self.card.features
        can_search = self.card.max_logprobs or self.card.max_beam_width
        with_grammars = ["strict", "bounded_whitespace", "reasoning_before_grammar"]
        return [
            *(["tools"] if "tools" in features else []),
            *(["guided_decoding"] if features & {"guide", "grammar"} else []),
            *(["beam_search"] if can_search and not self.card.embedding_size else []),
            *(["retrieval"] if self.catalogue and self.catalogue.index else []),
            *(with_grammars if "grammar" in features else []),
        ]

    def start(self, task: Task, emit: Emit) -> Cancel:
        """Starts a task on the best replica, or raises `Unavailable` if the model has none."""
        return self._balancer.start(task, emit)

    def compile(self, output_format: OutputFormat) -> Constraint:
        is_small = len(output_format.source) <= _SMALL_SOURCE
        cached = self._compile_small if is_small else self._compile_large
        # A description goes only into the prompt, and has no limit on its size.
        return cached(replace(output_format, description=None))

    def with_adapter(self, adapter: str) -> Self:
        adapted = copy.copy(self)
        adapted.name = adapted.adapter = adapter
        return adapted


def _compile(output_format: OutputFormat, vocabulary: Vocabulary) -> Constraint:
    try:
        constraint = isolated(compile_constraint, output_format, vocabulary.for_grammars)
    except NotCached as miss:
        miss.is_large = len(output_format.source) > _LARGE_SOURCE
        raise
    constraint.verifier.quick_check  # noqa: B018 (the decoder would build this on the event loop)
    return constraint


def _grammar(output: OutputSpec, vocabulary: Vocabulary) -> str | None:
    grammar = isolated(checked_grammar, output, vocabulary.for_grammars)
    if output.format.calls and output.format.calls.parameters:
        for tool in output.tools.values():
            tool.values.branches  # noqa: B018 (the parser would build these on the event loop)
    return grammar
