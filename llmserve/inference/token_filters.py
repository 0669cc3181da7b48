"""Checks a request's `stop_token_ids`, `allowed_token_ids` and `bad_words`, and encodes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmserve.inference.prompts import check_token_ids
from llmserve.protocol.errors import InvalidRequest
from llmserve.protocol.tasks import Sampling
from llmserve.routing.text_model import TextModel

# More than these crash vLLM's GPU worker, which checks too late. It has room for 128 stop tokens
# with the model's own, and for 128 bad words, each of which is sent with and without a space.
MAX_STOP_TOKENS, MAX_ALLOWED_TOKENS, MAX_BAD_WORDS = 64, 1024, 64
_MAX_BAD_WORD_TOKENS = 1024


@dataclass(frozen=True)
class TokenFilters:
    stop_token_ids: Sequence[int] = ()
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()

    def task_fields(self, model: TextModel, sampling: Sampling) -> dict[str, Any]:
        """Returns the fields of `Generate` that enforce the filters."""
        if not (self.stop_token_ids or self.allowed_token_ids or self.bad_words):
            return {}
        check_token_ids(model, list(self.stop_token_ids), "stop_token_ids")
        check_token_ids(model, list(self.allowed_token_ids), "allowed_token_ids")
        ends, bad_words = model.card.end_tokens, self._encode_bad_words(model)
        banned = {word[-1] for word in bad_words}
        if sampling.min_tokens:
            banned.update(ends, self.stop_token_ids)
        if self.allowed_token_ids and banned.issuperset(self.allowed_token_ids):
            # With every token masked, vLLM would write token 0.
            message = "'bad_words' or 'min_tokens' can rule out all of 'allowed_token_ids'."
            raise InvalidRequest(message, param="allowed_token_ids")
        # Many clients list the model's own end tokens, which every backend stops at already.
        stops = set(self.stop_token_ids).difference(() if sampling.ignore_eos else ends)
        return {
            "stop_token_ids": tuple(sorted(stops)),
            "allowed_token_ids": tuple(self.allowed_token_ids),
            "bad_words": bad_words,
        }

    def _encode_bad_words(self, model: TextModel) -> tuple[tuple[int, ...], ...]:
        texts = [space + word.lstrip() for word in self.bad_words for space in ("", " ")]
        encoded = tuple(dict.fromkeys(map(tuple, model.vocabulary.encode_batch(texts))))
        if () in encoded:
            raise InvalidRequest("'bad_words' has a word with no tokens.", param="bad_words")
        if (count := sum(map(len, encoded))) > _MAX_BAD_WORD_TOKENS:
            size = f"{count} tokens, with and without a leading space"
            message = f"'bad_words' came to {size}, above the limit of {_MAX_BAD_WORD_TOKENS}."
            raise InvalidRequest(message, param="bad_words")
        return encoded
