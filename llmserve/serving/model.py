"""A model on offer: its backend, and everything needed to turn requests into its tokens."""

import copy
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

from llmserve.backends.base import Backend
from llmserve.generation.constraint import compile_constraint
from llmserve.generation.template import ChatTemplate
from llmserve.generation.vocabulary import Vocabulary

_CACHED_CONSTRAINTS = 256


@dataclass(frozen=True)
class Prompting:
    """The operator's choices about prompts."""

    tool_call_parser: str = "auto"
    schema_in_prompt: bool = True


class ServedModel:
    """Slow to make: do so off the event loop."""

    def __init__(self, backend: Backend, prompting: Prompting | None = None) -> None:
        self.backend = backend
        self.prompting = prompting or Prompting()
        self.card = card = backend.card
        self.name = card.names[0]
        self.adapter: str | None = None
        self.created = int(time.time())
        self.vocabulary = Vocabulary(card)
        self.compile = lru_cache(_CACHED_CONSTRAINTS)(
            partial(compile_constraint, vocabulary=self.vocabulary)
        )
        self.template = None
        if not card.embedding_size:
            self.vocabulary.for_grammars  # noqa: B018 (built now, not under the first request)
            if card.tokenizer.chat_template:
                parser = self.prompting.tool_call_parser
                self.template = ChatTemplate(card.tokenizer, self.vocabulary, parser)

    def with_adapter(self, adapter: str) -> Self:
        adapted = copy.copy(self)
        adapted.name = adapted.adapter = adapter
        return adapted
