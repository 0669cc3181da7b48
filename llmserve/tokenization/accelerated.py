"""Encodes with `fastokens`, if it gives the same ids as `tokenizers` for the model's tokenizer."""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from tokenizers import Tokenizer

from llmserve.logs import log
from llmserve.tokenization.samples import SAMPLES

_CHECKED_ADDED_TOKENS = 512


class AcceleratedEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def equal_to(cls, reference: Tokenizer, definition: str) -> Self | None:
        """Returns None unless the library can load the tokenizer, and agrees with it on samples."""
        try:
            import fastokens  # It has no wheel for Arm.

            tokenizer = fastokens.Tokenizer.from_json_str(definition)
        except (ImportError, ValueError) as error:
            log.debug("Prompts are encoded without fastokens: %s", error)
            return None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        encoder, texts = cls(tokenizer), _texts_to_check(reference)
        expected = reference.encode_batch_fast(texts, add_special_tokens=False)
        if list(map(list, encoder.encode(texts) or ())) != [each.ids for each in expected]:
            log.debug("Prompts are encoded without fastokens: it gives other ids")
            return None
        return encoder

    def encode(self, texts: list[str]) -> Sequence["array[int]"] | None:
        """Adds no special tokens. Returns None if a text overflows the library's regex engine."""
        try:
            ids, offsets = self._tokenizer.encode_batch_flat(texts)
        except ValueError:
            return None
        tokens = array("I", ids)
        return [tokens[start:end] for start, end in pairwise(array("Q", offsets))]


def _texts_to_check(reference: Tokenizer) -> list[str]:
    """Added tokens differ in what they match beside them. Some models have thousands, all alike."""
    added = list(reference.get_added_tokens_decoder().values())
    unusual = [t for t in added if t.lstrip or t.rstrip or t.single_word or t.normalized]
    chosen = (t.content for t in (*added[:_CHECKED_ADDED_TOKENS], *unusual[:_CHECKED_ADDED_TOKENS]))
    around = [f"{text}a{text} b \n{text}\n c{text}{text}" for text in chosen]
    # The library splits a long text between threads.
    return ["", *SAMPLES, *(f" {text}" for text in SAMPLES), "\n".join(SAMPLES) * 100, *around]
