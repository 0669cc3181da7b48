"""Counts what one key uses, against its limits."""

import math
import time
from typing import NamedTuple

from llmserve.inference.keys import ApiKey
from llmserve.inference.shared_counters import SharedCounters
from llmserve.protocol.errors import RateLimited

_MINUTE = 60

# These are a key's columns. In the workers' rows, the first counts its running requests, and in
# the common row those on other frontends. The rest are in the common row, in pairs for requests
# and tokens: when each quota will be full again (the generic cell rate algorithm), how much
# this frontend has charged in all, and the limit that the first was computed with.
_RUNNING, _FULL_AT, _CHARGED, _RATE, KEY_COLUMNS = 0, 1, 3, 5, 7


class Quota(NamedTuple):
    unit: str
    limit: int
    seconds_to_refill: float

    @property
    def remaining(self) -> int:
        return max(0, math.floor(self.limit * (1 - self.seconds_to_refill / _MINUTE) + 1e-6))

    @property
    def seconds_to_next(self) -> float:
        return self.seconds_to_refill - _MINUTE * (1 - 1 / self.limit)


class UsageReport(NamedTuple):
    """Tells other frontends what a key has used on this one. Each pair is requests and tokens."""

    running: float
    charged: tuple[float, float]
    seconds_to_refill: tuple[float, float]


class KeyUsage:
    """Reads and writes a key's columns. To write, the caller must hold the counters' lock."""

    def __init__(self, key: ApiKey, counters: SharedCounters, first_column: int) -> None:
        counters.reserve(first_column + KEY_COLUMNS)
        self._counters, self._limits = counters, key.limits
        self._rates = key.limits.requests_per_minute, key.limits.tokens_per_minute
        self.running_column = first_column + _RUNNING
        self._full_at, self._charged = first_column + _FULL_AT, first_column + _CHARGED
        self._rate = first_column + _RATE
        for unit, rate in enumerate(self._rates):
            if counters.common[self._rate + unit] != (rate or 0):
                with counters:
                    self._change_rate(unit, rate or 0)

    def quotas(self) -> list[Quota]:
        quotas = zip(("requests", "tokens"), self._rates, self._seconds_to_refill(), strict=True)
        return [Quota(unit, limit, seconds) for unit, limit, seconds in quotas if limit]

    def check(self) -> None:
        """Raises `RateLimited` unless the key may start another request."""
        for quota in self.quotas():
            if not quota.remaining:
                rate = f"{quota.limit} {quota.unit} per minute"
                raise RateLimited(f"This key's limit is {rate}.", quota.seconds_to_next)
        column, limit = self.running_column, self._limits.concurrency
        if limit and self._counters.total(column) + self._counters.common[column] >= limit:
            raise RateLimited(f"This key's limit is {limit} requests at once.")

    def charge(self, requests: int, tokens: int) -> None:
        for unit, amount in enumerate((requests, tokens)):
            self._counters.common[self._charged + unit] += amount
            self._spend(unit, amount)

    def report(self) -> UsageReport:
        common, running = self._counters.common, self._counters.total(self.running_column)
        charged = common[self._charged], common[self._charged + 1]
        return UsageReport(running, charged, self._seconds_to_refill())

    def charge_from_elsewhere(self, before: UsageReport, after: UsageReport) -> None:
        for unit, total in enumerate(after.charged):
            self._spend(unit, max(0, total - before.charged[unit]))

    def catch_up(self, other: UsageReport) -> None:
        """Leaves the key no more of its quotas than it has on another frontend."""
        common, now = self._counters.common, time.monotonic()
        for column, seconds in enumerate(other.seconds_to_refill, self._full_at):
            common[column] = max(common[column], now + seconds)

    def set_running_elsewhere(self, requests: float) -> None:
        self._counters.common[self.running_column] = requests

    def _seconds_to_refill(self) -> tuple[float, float]:
        common, now = self._counters.common, time.monotonic()
        return max(0, common[self._full_at] - now), max(0, common[self._full_at + 1] - now)

    def _change_rate(self, unit: int, rate: int) -> None:
        """Keeps the amount that the key has used, which refills at the new rate from now on."""
        common = self._counters.common
        used = self._seconds_to_refill()[unit] * common[self._rate + unit]
        common[self._full_at + unit] = time.monotonic() + used / rate if used and rate else 0
        common[self._rate + unit] = rate

    def _spend(self, unit: int, amount: float) -> None:
        if amount and (per_minute := self._counters.common[self._rate + unit]):
            common, column = self._counters.common, self._full_at + unit
            common[column] = max(common[column], time.monotonic()) + amount * _MINUTE / per_minute
