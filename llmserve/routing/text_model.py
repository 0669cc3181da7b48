"""A model on offer: its replicas, and everything needed to turn requests into its tokens."""

import asyncio
import copy
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

from msgspec.structs import replace

from llmserve.chat.template import ChatTemplate
from llmserve.constraints.constraint import Constraint, OutputFormat, compile_constraint
from llmserve.constraints.grammar import grammar_error
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.pool import ReplicaPool
from llmserve.tokenization.vocabulary import Vocabulary

# Room for every tool of the largest request, without room for as many of the largest schemas.
_SMALL_SOURCE = 16 * 2**10
# How many beams are scored at once, so that the engine's batch keeps room for ordinary requests.
_SEARCH_SLOTS, _SEARCH_SLOTS_ON_GPU = 16, 64
_CACHED_SMALL, _CACHED_LARGE = 1024, 32


@dataclass(frozen=True)
class PromptOptions:
    """The operator's choices about prompts and replies."""

    tool_call_parser: str = "auto"
    schema_in_prompt: bool = True
    reasoning_parser: str = "auto"
    chat_template: str | None = None
    """In place of the model's own."""
    default_max_tokens: int | None = None
    max_tool_call_parse_bytes: int | None = None


class TextModel:
    """Slow to make: do so off the event loop."""

    def __init__(
        self,
        backend: ReplicaPool,
        prompt_options: PromptOptions | None = None,
        version: int = 1,
        **card_changes: Any,
    ) -> None:
        self.backend = backend
        self.version = version
        self.prompt_options = prompt_options = prompt_options or PromptOptions()
        template = prompt_options.chat_template or backend.card.tokenizer.chat_template
        tokenizer = replace(backend.card.tokenizer, chat_template=template)
        self.card = card = replace(backend.card, tokenizer=tokenizer, **card_changes)
        self.name = card.names[0]
        self.adapter: str | None = None
        self.created = int(time.time())
        self.vocabulary = Vocabulary(card)
        self.search_slots = asyncio.Semaphore(
            _SEARCH_SLOTS_ON_GPU if card.on_gpu else _SEARCH_SLOTS
        )
        self.catalogue: Catalogue | None = None
        compiler = partial(compile_constraint, vocabulary=self.vocabulary)
        self._compile_small = lru_cache(_CACHED_SMALL)(compiler)
        self._compile_large = lru_cache(_CACHED_LARGE)(compiler)
        self.grammar_error = lru_cache(_CACHED_LARGE)(
            partial(grammar_error, vocabulary=self.vocabulary)
        )
        self.template = None
        if not card.embedding_size:
            self.vocabulary.llguidance_tokenizer  # noqa: B018 (built now, not under the first request)
            if template:
                parsers = prompt_options.tool_call_parser, prompt_options.reasoning_parser
                self.template = ChatTemplate(tokenizer, self.vocabulary, *parsers, card.text_input)

    @property
    def capabilities(self) -> list[str]:
        """What differs between backends about constraints, for clients to look up."""
        features = frozenset() if self.card.embedding_size else self.card.features
        can_search = self.card.max_logprobs or self.card.max_beam_width
        whole = ["strict", "bounded_whitespace", "reasoning_before_grammar"]
        return [
            *(["tools"] if "tools" in features else []),
            *(["guided_decoding"] if features & {"guide", "grammar"} else []),
            *(["beam_search"] if can_search and not self.card.embedding_size else []),
            *(["retrieval"] if self.catalogue and self.catalogue.index else []),
            *(whole if "grammar" in features else []),
        ]

    def compile(self, wanted: OutputFormat) -> Constraint:
        is_small = len(wanted.source) + len(wanted.description or "") <= _SMALL_SOURCE
        return (self._compile_small if is_small else self._compile_large)(wanted)

    def with_adapter(self, adapter: str) -> Self:
        adapted = copy.copy(self)
        adapted.name = adapted.adapter = adapter
        return adapted
