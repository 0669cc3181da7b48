"""A model on offer: its replicas, and everything needed to turn requests into its tokens."""

import asyncio
import copy
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

from msgspec.structs import replace

from llmserve.backends.pool import Pool
from llmserve.generation.constraint import Constraint, Format, compile_constraint
from llmserve.generation.grammar import fault_in
from llmserve.generation.template import ChatTemplate
from llmserve.generation.tools import Tool
from llmserve.generation.vocabulary import Vocabulary
from llmserve.serving.shelf import Shelf

# Room for every tool of the largest request, without room for as many of the largest schemas.
_SMALL_SOURCE = 16 * 2**10
# How many beams are scored at once, so that the engine's batch keeps room for ordinary requests.
_SEARCH_SLOTS, _SEARCH_SLOTS_ON_GPU = 16, 64
_CACHED_SMALL, _CACHED_LARGE = 1024, 32


@dataclass(frozen=True)
class Prompting:
    """The operator's choices about prompts and replies."""

    tool_call_parser: str = "auto"
    schema_in_prompt: bool = True
    reasoning_parser: str = "auto"
    chat_template: str | None = None
    """In place of the model's own."""
    default_max_tokens: int | None = None
    max_tool_call_parse_bytes: int | None = None


class ServedModel:
    """Slow to make: do so off the event loop."""

    def __init__(
        self,
        backend: Pool,
        prompting: Prompting | None = None,
        version: int = 1,
        **card_changes: Any,
    ) -> None:
        self.backend = backend
        self.version = version
        self.prompting = prompting = prompting or Prompting()
        template = prompting.chat_template or backend.card.tokenizer.chat_template
        tokenizer = replace(backend.card.tokenizer, chat_template=template)
        self.card = card = replace(backend.card, tokenizer=tokenizer, **card_changes)
        self.name = card.names[0]
        self.adapter: str | None = None
        self.created = int(time.time())
        self.vocabulary = Vocabulary(card)
        self.search_slots = asyncio.Semaphore(
            _SEARCH_SLOTS_ON_GPU if card.on_gpu else _SEARCH_SLOTS
        )
        self.shelf: Shelf | None = None
        compiler = partial(compile_constraint, vocabulary=self.vocabulary)
        self._compile_small = lru_cache(_CACHED_SMALL)(compiler)
        self._compile_large = lru_cache(_CACHED_LARGE)(compiler)
        self.fault_in = lru_cache(_CACHED_LARGE)(partial(fault_in, vocabulary=self.vocabulary))
        self.template = None
        if not card.embedding_size:
            self.vocabulary.for_grammars  # noqa: B018 (built now, not under the first request)
            if template:
                parsers = prompting.tool_call_parser, prompting.reasoning_parser
                self.template = ChatTemplate(tokenizer, self.vocabulary, *parsers, card.text_input)

    @property
    def capabilities(self) -> list[str]:
        """What differs between backends about constraints, for clients to look up."""
        features = frozenset() if self.card.embedding_size else self.card.features
        can_search = self.card.most_scores or self.card.own_beam_width
        whole = ["strict", "bounded_whitespace", "reasoning_before_grammar"]
        return [
            *(["tools"] if "tools" in features else []),
            *(["guided_decoding"] if features & {"guide", "grammar"} else []),
            *(["beam_search"] if can_search and not self.card.embedding_size else []),
            *(["retrieval"] if self.shelf and self.shelf.index else []),
            *(whole if "grammar" in features else []),
        ]

    def compile(self, wanted: Format | Tool) -> Constraint:
        source = wanted.parameters if isinstance(wanted, Tool) else wanted.source
        is_small = len(source) + len(wanted.description or "") <= _SMALL_SOURCE
        return (self._compile_small if is_small else self._compile_large)(wanted)

    def with_adapter(self, adapter: str) -> Self:
        adapted = copy.copy(self)
        adapted.name = adapted.adapter = adapter
        return adapted
