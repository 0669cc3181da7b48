"""Thinking text: how a model marks it, and telling it from the reply that follows."""

from dataclasses import dataclass, replace
from typing import Self

from llmserve.tokenization.stops import partial_match_start


@dataclass(frozen=True)
class Thinking:
    start: str
    end: str
    begun: bool = False
    """The prompt has opened it. Otherwise the model may, as the first thing that it writes."""

    def after(self, prompt: str) -> Self | None:
        """How a reply to this prompt can think. Templates turn thinking off by closing it."""
        tail = prompt.rstrip()
        return None if tail.endswith(self.end) else replace(self, begun=tail.endswith(self.start))


_BY_PARSER = {"think": Thinking("<think>", "</think>"), "mistral": Thinking("[THINK]", "[/THINK]")}


def thinking_for(template: str, parser: str = "auto") -> Thinking | None:
    if parser != "auto":
        return _BY_PARSER.get(parser)
    known = _BY_PARSER.values()
    return next((each for each in known if each.start in template or each.end in template), None)


class ThoughtSplitter:
    """Cuts text into thought and reply, and drops the markers and the newlines around them."""

    def __init__(self, thinking: Thinking) -> None:
        self.is_thinking = thinking.begun
        self._markers = thinking
        self._undecided = not thinking.begun
        self._trimming = thinking.begun
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self._undecided:
            start = self._markers.start
            if len(text) < len(start) and start.startswith(text):
                self._held = text
                return "", ""
            self._undecided = False
            self.is_thinking = self._trimming = text.startswith(start)
            text = text.removeprefix(start)
        thought = ""
        if self.is_thinking:
            thought, ended, text = self._trim(text).partition(self._markers.end)
            if not ended:
                safe = len(thought[: partial_match_start(thought, self._markers.end)].rstrip("\n"))
                self._held = thought[safe:]
                return thought[:safe], ""
            self.is_thinking, self._trimming = False, True
        return thought.rstrip("\n"), self._trim(text)

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.is_thinking else ("", held)

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not text
        return text
