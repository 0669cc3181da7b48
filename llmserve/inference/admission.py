"""Admission control: each key's rate limits, and then the server's own capacity and queue."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmserve.inference.shared_counters import SharedCounters
from llmserve.protocol.errors import RateLimited, Unavailable

_MINUTE = 60
_QUEUE_SECONDS = 30
# A slot that another worker frees sends no signal, so it is polled for.
_SHARED_POLL_SECONDS = 0.01
# Bodies up to this size are bounded by the number of requests, and never count as bytes.
_SMALL_BODY = 64 * 2**10
# Each sequence is sent with its own copy of the prompt, the grammar and the images.
_MAX_COPIED_BYTES = 16 * 2**20

# These are the first columns of the shared counters. Two for each key follow. In the workers' rows,
# the first counts the key's running requests. In the common row, the two hold the times at which
# its request and token quotas will be full again (the generic cell rate algorithm).
_RUNNING, _EXTRA_SEQUENCES, _QUEUED, _BYTES, _COPIED_BYTES, _FIRST_KEY = range(6)


@dataclass(frozen=True)
class KeyLimits:
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


@dataclass(frozen=True)
class Capacity:
    running: int = 1024
    queued: int = 1024
    body_bytes: int = 256 * 2**20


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


class Admission:
    def __init__(
        self,
        key_limits: Sequence[KeyLimits] = (KeyLimits(),),
        capacity: Capacity | None = None,
        shared: tuple[Path, int, int] | tuple[()] = (),
    ) -> None:
        """`shared` holds the counters' file, the number of workers, and this one's number."""
        self.key_limits = key_limits
        self.capacity = capacity or Capacity()
        self.counters = SharedCounters(_FIRST_KEY + 2 * len(key_limits), *shared)
        self.is_closed = False
        self.open_slots = 0
        self.queue_lock = asyncio.Lock()
        self.slot_freed = asyncio.Event()

    @property
    def running(self) -> float:
        return self.counters.own[_RUNNING]

    @property
    def queued(self) -> float:
        return self.counters.own[_QUEUED]

    def check_open(self) -> None:
        if self.is_closed:
            raise Unavailable("The server is shutting down.")


class AdmissionSlot:
    """Holds one request's share of the server's limits. It must always be closed."""

    def __init__(self, admission: Admission, key: int) -> None:
        self._admission = admission
        self._counters = admission.counters
        self._limits = admission.key_limits[key]
        self._column = _FIRST_KEY + 2 * key
        self._held: dict[int, float] = {}
        admission.open_slots += 1

    def quotas(self) -> list[Quota]:
        rates = self._limits.requests_per_minute, self._limits.tokens_per_minute
        now, refills = time.monotonic(), self._counters.common[self._column :]
        quotas = zip(("requests", "tokens"), rates, refills, strict=False)
        return [Quota(unit, limit, max(0, due - now)) for unit, limit, due in quotas if limit]

    def charge_key_limits(self) -> None:
        self._admission.check_open()
        limit = self._limits.concurrency
        with self._counters:
            for quota in self.quotas():
                if not quota.remaining:
                    rate = f"{quota.limit} {quota.unit} per minute"
                    raise RateLimited(f"This key's limit is {rate}.", quota.seconds_to_next)
            if limit and self._counters.total(self._column) >= limit:
                raise RateLimited(f"This key's limit is {limit} requests at once.")
            self._set_held(self._column)
            self._charge(self._column, 1, self._limits.requests_per_minute)

    def hold_body(self, size: int) -> None:
        """Counts the body's bytes so far, and raises if the server holds too many."""
        if size > _SMALL_BODY:
            self._set_held(_BYTES, size)
            if self._counters.total(_BYTES) > (limit := self._admission.capacity.body_bytes):
                raise RateLimited(f"The server is at its limit of {limit} bytes of request bodies.")

    async def acquire(self) -> None:
        admission, capacity = self._admission, self._admission.capacity
        with self._counters:
            queued = self._counters.total(_QUEUED)
            if not queued and self._try_acquire():
                return
            if queued >= capacity.queued:
                raise self._overloaded("its queue is full")
            self._set_held(_QUEUED)
        try:
            async with asyncio.timeout(_QUEUE_SECONDS), admission.queue_lock:
                await self._wait_for_slot()
        except TimeoutError:
            raise self._overloaded(f"none has made room in {_QUEUE_SECONDS} seconds") from None
        finally:
            self._set_held(_QUEUED, 0)

    def widen(self, sequences: int, bytes_each: int) -> int:
        """Returns how many of a running request's sequences may run at once, and counts them.

        It takes at most half of the room that is left, so that later requests still find some.
        """
        if sequences == 1:
            return 1
        capacity, counters = self._admission.capacity, self._counters
        with counters:
            for column in (_EXTRA_SEQUENCES, _COPIED_BYTES):  # An earlier attempt may hold some.
                self._set_held(column, 0)
            free_bytes = min(
                (capacity.body_bytes - counters.total(_COPIED_BYTES)) / 2, _MAX_COPIED_BYTES
            )
            room = min(self._free_slots() / 2, free_bytes / max(1, bytes_each))
            extra = max(0, min(sequences - 1, int(room)))
            self._set_held(_EXTRA_SEQUENCES, extra)
            self._set_held(_COPIED_BYTES, extra * bytes_each)
        return 1 + extra

    def close(self, tokens: int) -> None:
        """Frees the slot, and charges the key for the `tokens` that the request used."""
        with self._counters:
            self._charge(self._column + 1, tokens, self._limits.tokens_per_minute)
            for column in list(self._held):
                self._set_held(column, 0)
        self._admission.open_slots -= 1
        self._admission.slot_freed.set()

    async def _wait_for_slot(self) -> None:
        freed = self._admission.slot_freed
        poll_seconds = _SHARED_POLL_SECONDS if self._counters.is_shared else None
        while True:
            with self._counters:
                if self._try_acquire():
                    return
            freed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(poll_seconds):
                    await freed.wait()

    def _try_acquire(self) -> bool:
        if is_free := self._free_slots() > 0:
            self._set_held(_RUNNING)
        return is_free

    def _free_slots(self) -> float:
        total = self._counters.total
        return self._admission.capacity.running - total(_RUNNING) - total(_EXTRA_SEQUENCES)

    def _set_held(self, column: int, amount: float = 1) -> None:
        self._counters.own[column] += amount - self._held.get(column, 0)
        self._held[column] = amount

    def _charge(self, column: int, amount: int, per_minute: int | None) -> None:
        if per_minute:
            refilled_at = max(self._counters.common[column], time.monotonic())
            self._counters.common[column] = refilled_at + amount * _MINUTE / per_minute

    def _overloaded(self, queue: str) -> RateLimited:
        limit = f"{self._admission.capacity.running} concurrent requests"
        return RateLimited(f"The server is at its limit of {limit}, and {queue}.")
