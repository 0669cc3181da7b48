"""Describes a limit on a reply's reasoning, and how the reasoning is ended there."""

from dataclasses import dataclass

_MAX_RESERVED_TOKENS = 4096


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    closing: list[int]
    """These tokens end the model's reasoning."""
    grammar: str | None
    """This is the grammar of what may follow them."""
    context_length: int

    def within(self, max_tokens: int) -> int:
        """Returns the budget, lowered if need be to keep some of `max_tokens` for the answer."""
        reserved = len(self.closing) + min(_MAX_RESERVED_TOKENS, max_tokens // 4)
        return max(0, min(self.tokens, max_tokens - reserved))
