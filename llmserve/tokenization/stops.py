"""Stop strings: found however the text is cut, and never shown."""

from collections.abc import Sequence


class StopFilter:
    """Passes text through, holding back any tail that could still grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str, *, armed: bool = True) -> str:
        """Until `min_tokens` is reached the filter is not `armed`, and lets stops through."""
        if not (self._stops and armed):
            return text
        text = self._held + text
        # The stop that is complete first wins, as it would if text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._held = ""
            return text[: min(found)[1]]
        safe = min(partial_match_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match_start(text: str, marker: str) -> int:
    """Where the longest tail of `text` that begins `marker` starts; `len(text)` if none does."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
