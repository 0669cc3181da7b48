"""Says how long to wait before a restart. Triton's stub imports this, so it needs no packages."""

import math
import time

_FIRST_SECONDS, _MAX_SECONDS = 0.5, 30
_STABLE_SECONDS = 60


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        """This counts the failures since the last stable minute."""
        self._recovered_at = math.inf

    def recovered(self) -> None:
        self._recovered_at = time.monotonic()

    def after_failure(self) -> float:
        if time.monotonic() - self._recovered_at > _STABLE_SECONDS:
            self.failures = 0
        self._recovered_at = math.inf
        self.failures += 1
        return min(_MAX_SECONDS, _FIRST_SECONDS * 2.0 ** min(self.failures - 1, 16))
