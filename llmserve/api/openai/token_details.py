"""Encodes what `return_token_ids`, `prompt_logprobs` and `continuous_usage_stats` add to a reply.

These fields are vLLM's, and so are the shapes here.
"""

from dataclasses import dataclass, field
from typing import Any

from llmserve.decoding.events import MIN_LOGPROB, OutputTokens, PromptTokens, Usage
from llmserve.protocol.delta import Logprobs
from llmserve.tokenization.vocabulary import Vocabulary


@dataclass
class _Choice:
    prompt: PromptTokens
    completion_tokens: int = 0
    unsent_ids: list[int] = field(default_factory=list)
    has_sent_prompt: bool = False


class TokenDetails:
    """Collects each choice's tokens until its next chunk, so that no chunk is sent for them."""

    def __init__(self, vocabulary: Vocabulary, *, has_ids: bool, top_logprobs: int | None) -> None:
        self._vocabulary = vocabulary
        self._has_ids = has_ids
        self._top_logprobs = top_logprobs
        self._choices: dict[int, _Choice] = {}

    def add(self, event: PromptTokens | OutputTokens) -> None:
        if isinstance(event, PromptTokens):
            self._choices[event.choice] = _Choice(event)
        else:
            choice = self._choices[event.choice]
            choice.completion_tokens = event.total
            choice.unsent_ids += event.ids

    def usage(self, index: int) -> Usage:
        choice = self._choices[index]
        return Usage(choice.prompt.count, choice.completion_tokens)

    def take_output_fields(self, index: int) -> dict[str, Any]:
        choice = self._choices[index]
        ids, choice.unsent_ids = choice.unsent_ids, []
        return {"token_ids": ids} if self._has_ids else {}

    def take_prompt_fields(self, index: int) -> dict[str, Any]:
        """Returns the fields about a choice's prompt the first time, and nothing after that."""
        choice = self._choices[index]
        if choice.has_sent_prompt:
            return {}
        choice.has_sent_prompt, prompt = True, choice.prompt
        fields: dict[str, Any] = {"prompt_token_ids": prompt.ids} if self._has_ids else {}
        if self._top_logprobs is not None:
            scored = zip(prompt.ids[1:], prompt.logprobs or (), strict=True)
            fields["prompt_logprobs"] = [None, *(self._position(*pair) for pair in scored)]
        return fields

    def _position(self, token: int, logprobs: Logprobs) -> dict[int, Any]:
        ranked = enumerate(logprobs.top_logprobs[: self._top_logprobs], 1)
        entries = [(logprobs.rank, (token, logprobs.logprob)), *ranked]
        return {
            other: {
                "logprob": max(MIN_LOGPROB, logprob),
                "rank": rank,
                "decoded_token": self._vocabulary.piece(other).decode(errors="replace"),
            }
            for rank, (other, logprob) in entries
        }
