"""Spreads a text model's tasks over its replicas, and ejects those that fail or stall."""

import asyncio
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from llmserve.backends.base import Backend
from llmserve.logs import log
from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.errors import ENGINE_SILENT
from llmserve.protocol.tasks import Task
from llmserve.routing.affinity import conversation_key, prefix_hashes, rendezvous_weight
from llmserve.routing.pool import Member, ReplicaPool

_TICK_SECONDS = 1
_FAILURES_TO_EJECT = 5
# A replica is passed over when it has this many times the idlest one's load, and this many more.
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.5, 4


@dataclass(frozen=True)
class BalancerOptions:
    routing: Literal["prefix", "round-robin"] = "prefix"
    stall_seconds: float = 300


class Balancer:
    def __init__(
        self, pool: ReplicaPool[Backend], end_tokens: Collection[int], options: BalancerOptions
    ) -> None:
        self._pool = pool
        self._end_tokens = end_tokens
        self._options = options
        self._busy: set[Member[Backend]] = set()
        self._turns = itertools.count()
        self._stall_timer: asyncio.TimerHandle | None = None

    def start(self, task: Task, emit: Emit) -> Cancel:
        member = self._choose(task)
        is_active = True

        def release() -> None:
            nonlocal is_active
            member.active_requests -= is_active
            is_active = False

        def on_delta(delta: Delta) -> None:
            member.silent_seconds = 0
            if delta.finish or delta.failure:
                release()
                self._record_outcome(member, delta)
            emit(delta)

        def cancel() -> None:
            release()
            stop()

        stop = member.backend.start(task, on_delta)
        self._pool.count_request(member)
        self._busy.add(member)
        self._schedule_stall_check()
        return cancel

    def _choose(self, task: Task) -> Member[Backend]:
        members = self._pool.candidates(task.adapter)
        if len(self._pool.members) == 1 or self._options.routing == "round-robin":
            return members[next(self._turns) % len(members)]
        limit = min(m.active_requests for m in members) * _OVERLOAD_FACTOR + _OVERLOAD_MARGIN
        hashes = prefix_hashes(task.prompt, task.adapter)
        key = conversation_key(task.prompt, self._end_tokens)
        chosen = max(
            (member for member in members if member.active_requests <= limit),
            key=lambda m: (m.prefixes.matching_blocks(hashes), rendezvous_weight(key, m.replica)),
        )
        chosen.prefixes.add(hashes)
        return chosen

    def _record_outcome(self, member: Member[Backend], last: Delta) -> None:
        kind = last.failure.kind if last.failure else None
        if kind not in ("failed", "unavailable"):
            member.consecutive_failures = 0
            return
        self._pool.failed_requests += 1
        member.consecutive_failures += 1
        if kind == "unavailable" or member.consecutive_failures >= _FAILURES_TO_EJECT:
            self._pool.eject(member)

    def _schedule_stall_check(self) -> None:
        if self._busy and not self._stall_timer:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(_TICK_SECONDS, self._check_for_stalls)

    def _check_for_stalls(self) -> None:
        # Silence counts by replica, because a request that waits in a moving queue is silent too.
        self._stall_timer = None
        self._busy = {member for member in self._busy if member.active_requests}
        for member in list(self._busy):
            member.silent_seconds += _TICK_SECONDS
            if member.silent_seconds > self._options.stall_seconds:
                log.error("%s: %s has stalled", self._pool.name, member.replica)
                member.backend.fail_all(ENGINE_SILENT)
        self._schedule_stall_check()
