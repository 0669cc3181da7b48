"""How long to wait before starting again something that keeps failing. Standard library only."""

import math
import time

_FIRST_SECONDS, _MOST_SECONDS = 0.5, 30
_STABLE_SECONDS = 60


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        """In a row, with no stable spell between them."""
        self._recovered_at = math.inf

    def recovered(self) -> None:
        self._recovered_at = time.monotonic()

    def after_failure(self) -> float:
        if time.monotonic() - self._recovered_at > _STABLE_SECONDS:
            self.failures = 0
        self._recovered_at = math.inf
        self.failures += 1
        return min(_MOST_SECONDS, _FIRST_SECONDS * 2.0 ** min(self.failures - 1, 16))
