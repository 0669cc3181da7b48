"""Tokens to text, as they arrive."""

import codecs
from collections.abc import Sequence

from llmserve.generation.stops import StopFilter
from llmserve.generation.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Yields only whole characters, and nothing of a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> None:
        self._piece = vocabulary.piece
        self._unspoken = vocabulary.unspoken
        self._utf8 = _Utf8Decoder(errors="replace")
        self._stops = StopFilter(stops)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def feed(self, token: int) -> str:
        if token in self._unspoken:
            return ""
        return self._stops.feed(self._utf8.decode(self._piece(token)))

    def flush(self) -> str:
        """What was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._stops.feed(self._utf8.decode(b"", final=True)) + self._stops.flush()
