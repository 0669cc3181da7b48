"""Finds stop strings in streamed text, and keeps them out of the output."""

from collections.abc import Sequence


class StopFilter:
    """Passes text through, holding back any tail that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._buffer = ""

    def feed(self, text: str, *, enabled: bool = True) -> str:
        """Returns the text that is safe to send. Pass `enabled=False` until `min_tokens` is met."""
        if not (self._stops and enabled):
            return text
        text = self._buffer + text
        # The stop that is complete first wins, as it would if text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._buffer = ""
            return text[: min(found)[1]]
        safe = min(partial_match_start(text, stop) for stop in self._stops)
        self._buffer = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        buffered, self._buffer = self._buffer, ""
        return buffered


def partial_match_start(text: str, marker: str) -> int:
    """Returns the start of the longest suffix that is a prefix of `marker`, or `len(text)`."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
