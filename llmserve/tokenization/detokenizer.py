"""Converts token ids to text incrementally."""

import codecs
from collections.abc import Iterable

from llmserve.tokenization.vocabulary import Vocabulary


class Detokenizer:
    """Returns only whole characters, and skips special tokens other than a parser's `markers`."""

    def __init__(
        self, vocabulary: Vocabulary, markers: Iterable[str] = (), *, skips_special: bool = True
    ) -> None:
        self._piece = vocabulary.piece
        self._skipped = vocabulary.skipped_tokens if skips_special else frozenset()
        if kept := vocabulary.special_token_ids(markers):
            self._skipped -= kept
        self._partial = b""

    def feed(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._partial + self._piece(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """Returns U+FFFD if the last character is incomplete, and otherwise an empty string."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
