"""Stands in for a model's vocabulary where a grammar is checked, and no text is generated."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper


@dataclass(frozen=True)
class AddedTokens:
    """Has a token for each byte, and the model's added tokens at their own ids.

    Another process can build this in milliseconds, where the whole vocabulary would take seconds.
    """

    size: int
    end_tokens: tuple[int, ...]
    added: tuple[tuple[str, int], ...]
    special: frozenset[int]

    def added_token(self, text: str) -> int | None:
        return next((token for content, token in self.added if content == text), None)

    @property
    def llguidance_tokenizer(self) -> LLTokenizer:
        return _build(self)


@lru_cache(16)
def _build(tokens: AddedTokens) -> LLTokenizer:
    pieces = {token: content.encode() for content, token in tokens.added}
    unused = (token for token in count() if token not in pieces and token not in tokens.end_tokens)
    of_byte = [next(unused) for _ in range(256)]
    pieces |= {token: bytes([byte]) for byte, token in enumerate(of_byte)}

    class ByBytes:
        def __call__(self, text: bytes) -> list[int]:
            return [of_byte[byte] for byte in text]

    source: Any = ByBytes()
    source.tokens = [pieces.get(token, b"") for token in range(max(tokens.size, max(pieces) + 2))]
    source.special_token_ids = list(tokens.special)
    source.eos_token_id = next(iter(tokens.end_tokens), len(source.tokens) - 1)
    source.bos_token_id = None
    return LLTokenizer(TokenizerWrapper(source), slices=[])
