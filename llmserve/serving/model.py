"""A model on offer: its backend, and everything needed to turn requests into its tokens."""

import time
from functools import lru_cache, partial

from llmserve.backends.base import Backend
from llmserve.generation.constraint import compile_constraint
from llmserve.generation.template import ChatTemplate
from llmserve.generation.vocabulary import Vocabulary

_CACHED_CONSTRAINTS = 128


class ServedModel:
    """Slow to make: do so off the event loop."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.card = card = backend.card
        self.name = card.names[0]
        self.created = int(time.time())
        self.vocabulary = Vocabulary(card)
        self.vocabulary.for_grammars  # noqa: B018 (built now, not under the first request)
        source, special_tokens = card.tokenizer.chat_template, card.tokenizer.special_tokens
        self.template = ChatTemplate(source, special_tokens, self.vocabulary) if source else None
        self.compile = lru_cache(_CACHED_CONSTRAINTS)(
            partial(compile_constraint, vocabulary=self.vocabulary)
        )
