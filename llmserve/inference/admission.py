"""Admission control: each key's rate limits, and then the server's own capacity and queue."""

import asyncio
import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmserve.inference.key_usage import KEY_COLUMNS, KeyUsage, Quota
from llmserve.inference.keys import ApiKey, Keyring
from llmserve.inference.shared_counters import SharedCounters
from llmserve.protocol.errors import RateLimited, Unavailable

_QUEUE_SECONDS = 30
# A slot that another worker frees sends no signal, so it is polled for.
_SHARED_POLL_SECONDS = 0.01
# Bodies up to this size are bounded by the number of requests, and never count as bytes.
_SMALL_BODY = 64 * 2**10
# Each sequence is sent with its own copy of the prompt, the grammar and the images.
_MAX_COPIED_BYTES = 16 * 2**20
# A running request is never preempted, so this share of the slots is kept for the most urgent.
_RESERVED_SHARE = 1 / 8

# These are the first columns of the shared counters, and each key's follow.
_RUNNING, _EXTRA_SEQUENCES, _QUEUED, _BYTES, _COPIED_BYTES = range(5)
# While a worker has a queue, these hold the priorities of its first and last requests.
_HEAD, _TAIL, _FIRST_KEY = range(5, 8)


@dataclass(frozen=True)
class Capacity:
    running: int = 1024
    queued: int = 1024
    body_bytes: int = 256 * 2**20


class _Waiter(NamedTuple):
    slot: "AdmissionSlot"
    is_admitted: asyncio.Future[bool]


class Admission:
    def __init__(
        self,
        keyring: Keyring | None = None,
        capacity: Capacity | None = None,
        shared: tuple[Path, int, int] | tuple[()] = (),
    ) -> None:
        """`shared` holds the counters' file, the number of workers, and this one's number."""
        self.keyring = keyring or Keyring()
        self.capacity = capacity or Capacity()
        self.counters = SharedCounters(_FIRST_KEY, *shared)
        self.queue = _Queue(self.counters)
        self.is_closed = False
        self.open_slots = 0

    @property
    def running(self) -> float:
        return self.counters.own[_RUNNING]

    @property
    def queued(self) -> float:
        return self.counters.own[_QUEUED]

    def check_open(self) -> None:
        if self.is_closed:
            raise Unavailable("The server is shutting down.")

    def usage_of(self, key: ApiKey) -> KeyUsage:
        return KeyUsage(key, self.counters, _FIRST_KEY + KEY_COLUMNS * key.index)


class _Queue:
    """Holds one worker's waiting requests, by priority and then by arrival.

    `advance` and `leave` lock the counters. For the other methods, the caller does.
    """

    def __init__(self, counters: SharedCounters) -> None:
        self._counters = counters
        self._waiters: list[_Waiter] = []
        self._poll: asyncio.TimerHandle | None = None

    def priorities(self, end: int) -> list[float]:
        """Returns the priority at the `_HEAD` or the `_TAIL` of each worker's queue."""
        return [row[end] for row in self._counters.rows if row[_QUEUED]]

    def make_room(self, priority: int, limit: int) -> bool:
        """Returns whether a request may join, for which a less urgent one may be turned away."""
        if self._counters.total(_QUEUED) < limit:
            return True
        if self._waiters and self._waiters[-1].slot.priority > priority:
            self._pop(-1, is_admitted=False)
            return True
        # A less urgent request that another worker holds cannot be turned away from here.
        return len(self._waiters) < limit and any(p > priority for p in self.priorities(_TAIL))

    def join(self, slot: "AdmissionSlot") -> _Waiter:
        waiter = _Waiter(slot, asyncio.get_running_loop().create_future())
        bisect.insort(self._waiters, waiter, key=lambda each: each.slot.priority)
        self._publish()
        return waiter

    def leave(self, waiter: _Waiter) -> None:
        with self._counters:
            self._waiters = [each for each in self._waiters if each is not waiter]
            self._publish()

    def advance(self) -> None:
        """Admits requests from the head for as long as there is room."""
        if not self._waiters:
            return
        with self._counters:
            while self._waiters:
                slot = self._waiters[0].slot
                if slot.priority > min(self.priorities(_HEAD)) or not slot.try_acquire():
                    break
                self._pop(0, is_admitted=True)
        if self._counters.is_shared:
            if self._poll:
                self._poll.cancel()
            self._poll = asyncio.get_running_loop().call_later(_SHARED_POLL_SECONDS, self.advance)

    def _pop(self, position: int, *, is_admitted: bool) -> None:
        future = self._waiters.pop(position).is_admitted
        if not future.cancelled():
            future.set_result(is_admitted)
        self._publish()

    def _publish(self) -> None:
        own, waiters = self._counters.own, self._waiters
        own[_QUEUED] = len(waiters)
        if waiters:
            own[_HEAD], own[_TAIL] = waiters[0].slot.priority, waiters[-1].slot.priority


class AdmissionSlot:
    """Holds one request's share of the server's limits. It must always be closed."""

    def __init__(self, admission: Admission, key: ApiKey, priority: int = 0) -> None:
        self.priority = priority
        self._admission = admission
        self._counters = admission.counters
        self._usage = admission.usage_of(key)
        self._held: dict[int, float] = {}
        admission.open_slots += 1

    def quotas(self) -> list[Quota]:
        return self._usage.quotas()

    def charge_key_limits(self) -> None:
        self._admission.check_open()
        with self._counters:
            self._usage.check()
            self._set_held(self._usage.running_column)
            self._usage.charge(requests=1, tokens=0)

    def hold_body(self, size: int) -> None:
        """Counts the body's bytes so far, and raises if the server holds too many."""
        if size > _SMALL_BODY:
            self._set_held(_BYTES, size)
            if self._counters.total(_BYTES) > (limit := self._admission.capacity.body_bytes):
                raise RateLimited(f"The server is at its limit of {limit} bytes of request bodies.")

    async def acquire(self) -> None:
        queue = self._admission.queue
        with self._counters:
            if all(self.priority < p for p in queue.priorities(_HEAD)) and self.try_acquire():
                return
            if not queue.make_room(self.priority, self._admission.capacity.queued):
                raise self._overloaded("its queue is full")
            waiter = queue.join(self)
        queue.advance()
        try:
            async with asyncio.timeout(_QUEUE_SECONDS):
                if not await waiter.is_admitted:
                    raise self._overloaded("a more urgent request took this one's place")
        except TimeoutError:
            raise self._overloaded(f"none has made room in {_QUEUE_SECONDS} seconds") from None
        finally:
            if waiter.is_admitted.cancelled():
                queue.leave(waiter)

    def try_acquire(self) -> bool:
        """Takes a slot if one is free. The caller must hold the counters' lock."""
        if is_free := self._free_slots() > 0:
            self._set_held(_RUNNING)
        return is_free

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
            self._usage.charge(requests=0, tokens=tokens)
            for column in list(self._held):
                self._set_held(column, 0)
        self._admission.open_slots -= 1
        self._admission.queue.advance()

    def _free_slots(self) -> float:
        slots, total = self._admission.capacity.running, self._counters.total
        if self.priority > self._admission.keyring.first_priority:
            slots -= int(slots * _RESERVED_SHARE)
        return slots - total(_RUNNING) - total(_EXTRA_SEQUENCES)

    def _set_held(self, column: int, amount: float = 1) -> None:
        self._counters.own[column] += amount - self._held.get(column, 0)
        self._held[column] = amount

    def _overloaded(self, queue: str) -> RateLimited:
        limit = f"{self._admission.capacity.running} concurrent requests"
        return RateLimited(f"The server is at its limit of {limit}, and {queue}.")
