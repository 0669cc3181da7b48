"""Tracks the replicas that have one version of a model, and which of them are healthy."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llmserve.backends.base import BaseBackend
from llmserve.backoff import Backoff
from llmserve.logs import log
from llmserve.protocol.errors import Unavailable
from llmserve.routing.affinity import RecentPrefixes

_PROBE_SECONDS = 1

BackendT = TypeVar("BackendT", bound=BaseBackend)


@dataclass(eq=False)
class Member(Generic[BackendT]):
    replica: str
    backend: BackendT
    active_requests: int = 0
    total_requests: int = 0
    silent_seconds: float = 0
    consecutive_failures: int = 0
    prefixes: RecentPrefixes = field(default_factory=RecentPrefixes)
    adapters: tuple[str, ...] | None = None
    """All of the replica's instances serve these. None means those of the model's card."""
    readmission: asyncio.Task[None] | None = None
    """This task runs for as long as the member is ejected."""
    backoff: Backoff = field(default_factory=Backoff)


class ReplicaPool(Generic[BackendT]):
    """An ejected member gets no requests until it passes a readiness check."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.members: list[Member[BackendT]] = []
        # A rollout judges a version by these two.
        self.total_requests = self.failed_requests = 0

    @property
    def is_available(self) -> bool:
        return any(not member.readmission for member in self.members)

    def candidates(self, adapter: str | None = None) -> list[Member[BackendT]]:
        """Returns the healthy members. If there are none it returns all, as one may be back."""
        members = self.members
        if adapter:
            members = [m for m in members if m.adapters is None or adapter in m.adapters]
        if not members:
            raise Unavailable("The model has just been unloaded.", param="model")
        return [member for member in members if not member.readmission] or members

    def count_request(self, member: Member[BackendT]) -> None:
        """Counts a request as active. The caller lowers `active_requests` when it ends."""
        member.active_requests += 1
        member.total_requests += 1
        self.total_requests += 1

    def add(self, replica: str, backend: BackendT) -> Member[BackendT]:
        self.members.append(member := Member(replica, backend))
        return member

    def remove(self, member: Member[BackendT]) -> None:
        """Sends a member no more requests. Those that it is running carry on."""
        self.members.remove(member)
        if member.readmission:
            member.readmission.cancel()

    def eject(self, member: Member[BackendT]) -> None:
        if member in self.members and not member.readmission:
            member.readmission = asyncio.create_task(self._readmit(member))

    async def is_ready(self) -> bool:
        """Returns as soon as any replica is ready, because a dead one takes seconds to answer."""
        checks = [asyncio.ensure_future(member.backend.is_ready()) for member in self.members]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for check in checks:
                check.cancel()

    async def _readmit(self, member: Member[BackendT]) -> None:
        level = logging.WARNING if len(self.members) > 1 else logging.DEBUG
        log.log(level, "%s: ejected %s", self.name, member.replica)
        await asyncio.sleep(member.backoff.after_failure())
        while not await member.backend.is_ready():  # noqa: ASYNC110
            await asyncio.sleep(_PROBE_SECONDS)
        log.log(level, "%s: readmitted %s", self.name, member.replica)
        member.backoff.recovered()
        member.readmission, member.consecutive_failures = None, 0
        member.prefixes = RecentPrefixes()
