"""One version of a model, on every replica that has it."""

import asyncio
import itertools
import logging
from dataclasses import dataclass, field
from typing import Literal

from llmserve.backends.base import Backend
from llmserve.backoff import Backoff
from llmserve.protocol.card import ModelCard
from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.errors import Unavailable
from llmserve.protocol.tasks import Task
from llmserve.routing.affinity import SentPrefixes, attraction, opening_of, prefixes_of

log = logging.getLogger("llmserve")

_WATCH_SECONDS = 1
_FAILURES_TO_EJECT = 5
# A replica is much busier than the idlest when it has this many times its load, and this many more.
_BUSIER_TIMES, _BUSIER_PLUS = 1.5, 4


@dataclass(frozen=True)
class PoolPolicy:
    routing: Literal["prefix", "round-robin"] = "prefix"
    stall_seconds: float = 300


@dataclass(eq=False)
class _Member:
    replica: str
    backend: Backend
    load: int = 0
    silent_seconds: int = 0
    failures_in_a_row: int = 0
    readmission: asyncio.Task[None] | None = None
    """Set while it is ejected."""
    backoff: Backoff = field(default_factory=Backoff)
    sent: SentPrefixes = field(default_factory=SentPrefixes)


class ReplicaPool:
    def __init__(self, card: ModelCard, policy: PoolPolicy | None = None) -> None:
        self.card = card
        self.started = self.failed = 0
        self._policy = policy or PoolPolicy()
        self._members: list[_Member] = []
        self._busy: set[_Member] = set()
        self._turns = itertools.count()
        self._watch: asyncio.TimerHandle | None = None

    @property
    def is_available(self) -> bool:
        return any(not member.readmission for member in self._members)

    def add(self, replica: str, backend: Backend) -> None:
        self._members.append(_Member(replica, backend))

    def remove(self, backend: Backend) -> None:
        """What it is running carries on."""
        for member in [member for member in self._members if member.backend is backend]:
            self._members.remove(member)
            if member.readmission:
                member.readmission.cancel()

    def eject(self, backend: Backend) -> None:
        for member in self._members:
            if member.backend is backend and not member.readmission:
                member.readmission = asyncio.create_task(self._readmit(member))

    async def is_ready(self) -> bool:
        """As soon as any replica is, as a dead one may take seconds to say so."""
        checks = [asyncio.ensure_future(member.backend.is_ready()) for member in self._members]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for check in checks:
                check.cancel()

    def start(self, task: Task, emit: Emit) -> Cancel:
        member = self._choose(task)
        is_running = True

        def release() -> None:
            nonlocal is_running
            member.load -= is_running
            is_running = False

        def heard(delta: Delta) -> None:
            member.silent_seconds = 0
            if delta.finish or delta.failure:
                release()
                self._judge(member, delta)
            emit(delta)

        def cancel() -> None:
            release()
            stop()

        stop = member.backend.start(task, heard)
        member.load += 1
        self.started += 1
        self._busy.add(member)
        self._keep_watch()
        return cancel

    def _choose(self, task: Task) -> _Member:
        # With all of them ejected, one may still have recovered since it was last asked.
        members = [each for each in self._members if not each.readmission] or self._members
        if not members:
            raise Unavailable("The model has just been unloaded.", param="model")
        if len(self._members) == 1 or self._policy.routing == "round-robin":
            return members[next(self._turns) % len(members)]
        most = min(member.load for member in members) * _BUSIER_TIMES + _BUSIER_PLUS
        prefixes = prefixes_of(task.prompt, task.adapter)
        opening = opening_of(task.prompt, self.card.end_tokens)
        chosen = max(
            (member for member in members if member.load <= most),
            key=lambda each: (each.sent.depth(prefixes), attraction(opening, each.replica)),
        )
        chosen.sent.add(prefixes)
        return chosen

    def _judge(self, member: _Member, last: Delta) -> None:
        kind = last.failure.kind if last.failure else None
        if kind not in ("failed", "unavailable"):
            member.failures_in_a_row = 0
            return
        self.failed += 1
        member.failures_in_a_row += 1
        is_bad = kind == "unavailable" or member.failures_in_a_row >= _FAILURES_TO_EJECT
        if is_bad:
            self.eject(member.backend)

    async def _readmit(self, member: _Member) -> None:
        level = logging.WARNING if len(self._members) > 1 else logging.DEBUG
        log.log(level, "%s: ejected %s", self.card.names[0], member.replica)
        await asyncio.sleep(member.backoff.after_failure())
        while not await member.backend.is_ready():  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_SECONDS)
        log.log(level, "%s: readmitted %s", self.card.names[0], member.replica)
        member.backoff.recovered()
        member.readmission, member.failures_in_a_row, member.sent = None, 0, SentPrefixes()

    def _keep_watch(self) -> None:
        if self._busy and not self._watch:
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._find_stalls)

    def _find_stalls(self) -> None:
        """By replica, not by request: one that waits in a moving queue is silent too."""
        self._watch = None
        self._busy = {member for member in self._busy if member.load}
        for member in list(self._busy):
            member.silent_seconds += _WATCH_SECONDS
            if member.silent_seconds > self._policy.stall_seconds:
                log.error("%s: %s has stalled", self.card.names[0], member.replica)
                member.backend.fail_all("The model's engine has stopped answering.")
        self._keep_watch()
