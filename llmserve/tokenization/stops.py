"""Finds stop strings in streamed text, and ends the output there."""

from collections.abc import Sequence


class StopFilter:
    """Passes text through, holding back any tail that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self.stopped = False
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._buffer = ""
        self._matched = [0] * len(stops)
        """The buffer ends with this many of each stop's first characters."""

    def feed(self, text: str, *, enabled: bool = True) -> str:
        """Returns the text that is safe to send. Pass `enabled=False` until `min_tokens` is met."""
        if not (self._stops and enabled):
            return text
        held, text = len(self._buffer), self._buffer + text
        # The stop that is complete first wins, as it would if text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._buffer = ""
            end, start = min(found)
            self.matched = text[start:end]
            return text[: end if self._include_stop else start]
        # A match can start no earlier than the last one did, which keeps the work linear.
        self._matched = [
            _partial_match(text, stop, held - matched)
            for stop, matched in zip(self._stops, self._matched, strict=True)
        ]
        safe = len(text) - max(self._matched)
        self._buffer = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        buffered, self._buffer, self._matched = self._buffer, "", [0] * len(self._stops)
        return buffered


def _partial_match(text: str, marker: str, start: int) -> int:
    """Returns the length of the longest suffix of `text[start:]` that is a prefix of `marker`."""
    at = text.find(marker[0], max(start, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) - at if at >= 0 else 0
