"""Separates a model's reasoning from the content that follows it."""

from dataclasses import dataclass, replace
from typing import Self

from llmserve.tokenization.stops import partial_match_start


@dataclass(frozen=True)
class ReasoningMarkers:
    """Holds the markers that a model writes around its reasoning."""

    start: str
    end: str
    opened_by_prompt: bool = False
    """The prompt ends with `start`. Otherwise the model may begin its reply with it."""

    def for_prompt(self, prompt: str) -> Self | None:
        """Returns None if the prompt ends with `end`, which is how templates turn reasoning off."""
        tail = prompt.rstrip()
        return (
            None
            if tail.endswith(self.end)
            else replace(self, opened_by_prompt=tail.endswith(self.start))
        )


_BY_PARSER = {
    "think": ReasoningMarkers("<think>", "</think>"),
    "mistral": ReasoningMarkers("[THINK]", "[/THINK]"),
}


def reasoning_markers_for(template: str, parser: str = "auto") -> ReasoningMarkers | None:
    if parser != "auto":
        return _BY_PARSER.get(parser)
    used = (pair for pair in _BY_PARSER.values() if pair.start in template or pair.end in template)
    return next(used, None)


class ReasoningParser:
    """Splits streamed text into (reasoning, content), without the markers or their newlines."""

    def __init__(self, markers: ReasoningMarkers) -> None:
        self.in_reasoning = markers.opened_by_prompt
        self._markers = markers
        self._undecided = not markers.opened_by_prompt
        self._trimming = markers.opened_by_prompt
        self._buffer = ""

    def feed(self, text: str) -> tuple[str, str]:
        text, self._buffer = self._buffer + text, ""
        if self._undecided:
            start = self._markers.start
            if len(text) < len(start) and start.startswith(text):
                self._buffer = text
                return "", ""
            self._undecided = False
            self.in_reasoning = self._trimming = text.startswith(start)
            text = text.removeprefix(start)
        reasoning = ""
        if self.in_reasoning:
            reasoning, ended, text = self._trim(text).partition(self._markers.end)
            if not ended:
                safe = len(
                    reasoning[: partial_match_start(reasoning, self._markers.end)].rstrip("\n")
                )
                self._buffer = reasoning[safe:]
                return reasoning[:safe], ""
            self.in_reasoning, self._trimming = False, True
        return reasoning.rstrip("\n"), self._trim(text)

    def flush(self) -> tuple[str, str]:
        buffered, self._buffer = self._buffer, ""
        return (buffered, "") if self.in_reasoning else ("", buffered)

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not text
        return text
