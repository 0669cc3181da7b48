"""Tokens to text, as they arrive."""

import codecs
from collections.abc import Iterable

from llmserve.tokenization.vocabulary import Vocabulary


class Detokenizer:
    """Yields only whole characters, and no control token but the `markers` that a parser needs."""

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str] = ()) -> None:
        self._piece = vocabulary.piece
        self._unspoken = vocabulary.skipped_tokens
        if spoken := vocabulary.special_among(markers):
            self._unspoken -= spoken
        self._partial = b""

    def feed(self, token: int) -> str:
        if token in self._unspoken:
            return ""
        data = self._partial + self._piece(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """A character that was cut short becomes U+FFFD."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
