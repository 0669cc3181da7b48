"""Reads the reasoning of an earlier reply, in each of the forms in which clients send it back."""

from typing import Any, Literal

from llmserve.api.parsing import OpenObject

# A block holds its text under one of these keys. Encrypted and redacted blocks have none of them.
_TEXT_KEYS = ("thinking", "reasoning", "text", "content")


def text_in(value: Any, keys: tuple[str, ...] = _TEXT_KEYS) -> str:
    """Returns the text in a string, a block or a list of blocks. Any other value holds none."""
    if isinstance(value, list):
        # Clients collect a stream's fragments in such lists, so nothing may go between them.
        return "".join(text_in(item, keys) for item in value)
    if isinstance(value, dict):
        return next(filter(None, (text_in(value.get(key)) for key in keys)), "")
    return value if isinstance(value, str) else ""


class ThinkingPart(OpenObject):
    """LangChain and the clients of Anthropic and Mistral keep reasoning among the content."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]
    thinking: Any = None
    reasoning: Any = None
    text: Any = None

    def read(self) -> str:
        return text_in(dict(self))


class WithThinking(OpenObject):
    """Gateways repeat the same reasoning under several names, so only the first is read."""

    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    thinking_blocks: Any = None
    reasoning_details: Any = None

    def read_thinking(self, parts: list[ThinkingPart]) -> str | None:
        given = (text_in(getattr(self, name)) for name in _FIELDS)
        return (
            next(filter(None, given), None)
            or "".join(part.read() for part in parts)
            or text_in(self.reasoning_details, ("summary",))
            or None
        )


_FIELDS = tuple(WithThinking.model_fields)


def split_thinking(content: str | list[Any]) -> tuple[list[ThinkingPart], str | list[Any]]:
    """Returns the parts that hold reasoning, and the rest of the content."""
    if isinstance(content, str):
        return [], content
    thinking = [part for part in content if isinstance(part, ThinkingPart)]
    return thinking, [part for part in content if not isinstance(part, ThinkingPart)]
