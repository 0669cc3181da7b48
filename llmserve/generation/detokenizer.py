"""Tokens to text, as they arrive."""

import codecs
from collections.abc import Iterable

from llmserve.generation.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Yields only whole characters, and no control token but the `markers` that a parser needs."""

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str] = ()) -> None:
        self._piece = vocabulary.piece
        self._unspoken = vocabulary.unspoken
        if spoken := vocabulary.special_among(markers):
            self._unspoken -= spoken
        self._utf8 = _Utf8Decoder(errors="replace")

    def feed(self, token: int) -> str:
        return "" if token in self._unspoken else self._utf8.decode(self._piece(token))

    def flush(self) -> str:
        """A character that was cut short becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
