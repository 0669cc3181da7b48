"""Moves a model's traffic to another version in steps, and back again if that goes badly."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import POLL_SECONDS
from llmserve.control.loader import PoolMembership
from llmserve.control.model_control import (
    PROBE_SECONDS,
    ModelControl,
    as_conflict,
    on_every_replica,
)
from llmserve.control.smoke_test import gpu_share, smoke_test
from llmserve.logs import log
from llmserve.protocol.errors import Conflict, ServingError, Unavailable
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import LoadPlan, forget_candidate, kept_versions, update_rollout
from llmserve.repository.rollout import Rollout as Rollout
from llmserve.routing.pool import ReplicaPool
from llmserve.routing.text_model import TextModel
from llmserve.triton.base import ModelVersion

_LEASE_SECONDS = 15
# After this long, every frontend has read a change to the rollout file.
_SETTLE_SECONDS = 2.5 * POLL_SECONDS
_TOLERATED_FAILURES = 0.05

Strategy = Literal["auto", "side-by-side", "rolling"]


@dataclass(frozen=True)
class Schedule:
    shares: Sequence[float] = (0.1, 0.5, 1)
    seconds: float = 10
    """The promotion waits this long at each share, or when rolling, after each replica."""
    strategy: Strategy = "auto"


async def promote(
    control: ModelControl, name: str, version: int | None, schedule: Schedule
) -> Rollout:
    async with control.exclusive(name) as family:
        if version is None:
            version = max(stored_versions(control.repository, family), default=1)
        return await _Promotion(control, family, version, schedule).run()


async def roll_back(control: ModelControl, name: str) -> Rollout:
    """Calls off a promotion that is under way on any frontend, or else undoes the last one."""
    family, repository = await control.find(name), control.repository
    rollout = control.fleet.stored.rollouts.get(family)
    if rollout and rollout.is_under_way:
        with as_conflict():
            expired = await asyncio.to_thread(
                update_rollout, repository, family, lambda found: (found or rollout).expired()
            )
        await control.fleet.publish()
        return expired
    if not rollout or rollout.previous is None:
        raise Conflict(f"The model {name!r} has no earlier version to go back to.")
    return await promote(control, name, rollout.previous, Schedule(shares=(), seconds=0))


class _Promotion:
    def __init__(
        self, control: ModelControl, family: str, version: int, schedule: Schedule
    ) -> None:
        self._control, self._fleet = control, control.fleet
        self._family, self._new, self._schedule = family, version, schedule
        self._folder = control.folder_of(family, version)
        self._replicas = self._fleet.reachable
        self._route = self._fleet.registry.table.text.get(family)
        rollout = self._fleet.stored.rollouts.get(family)
        serving = self._fleet.registry.live_version(family)
        if (old := rollout.live if rollout else serving) is None:
            raise Conflict(f"The model {family!r} is not loaded.")
        self._old, self._has_traffic = old, serving is not None
        if self._old == version:
            raise Conflict(f"Version {version} already has the traffic.")
        self._had_new = [watcher for watcher in self._replicas if self._membership_on(watcher)]
        self._replaced: list[ReplicaWatcher] = []
        self._has_failed_to_undo = False
        self._baselines: dict[ReplicaPool[Any], tuple[int, int]] = {}
        """These are each new pool's total and failed requests from before the promotion."""

    async def run(self) -> Rollout:
        is_rolling = self._must_roll()
        await self._update(self._begun)
        lease = asyncio.create_task(self._renew_lease())
        try:
            await (self._replica_by_replica() if is_rolling else self._side_by_side())
            # As an expired candidate, the old version is unloaded even if this frontend dies.
            promoted = Rollout(live=self._new, previous=self._old, candidate=self._old)
            await self._change(lambda _: promoted)
        except ServingError as error:
            log.error("%s: version %d is rolled back: %s", self._family, self._new, error.message)
            await self._undo()
            await self._update(self._abandoned)
            raise Conflict(f"Version {self._new} was rolled back. {error.message}") from error
        finally:
            lease.cancel()
            with contextlib.suppress(Conflict):  # The lease is still held if the server stops.
                await self._change(Rollout.expired)
        await self._retire_old()
        if self._has_reached_all:
            repository = self._control.repository
            await asyncio.to_thread(forget_candidate, repository, self._family, promoted)
        return promoted

    @property
    def _has_reached_all(self) -> bool:
        """If it has not, the candidate stays in the file until the other replicas are mended."""
        return not self._has_failed_to_undo and all(
            watcher.is_reachable and watcher in self._replicas
            for watcher in self._fleet.replicas.values()
        )

    def _must_roll(self) -> bool:
        if self._schedule.strategy == "auto":
            old = self._route.versions.get(self._old) if self._route else None
            if not (old and old[0].card.on_gpu) or self._had_new == self._replicas:
                return False
            folder = self._control.folder_of(self._family, self._old)
            shares = gpu_share(folder, self._old), gpu_share(self._folder, self._new)
            if round(sum(shares), 6) <= 1:
                return False
            why = "The two versions take {:.0%} and {:.0%} of a GPU".format(*shares)
        elif self._schedule.strategy == "side-by-side":
            return False
        else:
            why = "Rolling takes a replica out of service"
        if len(self._replicas) < 2:
            raise Conflict(
                f"{why}, and there is only one replica. Add another, lower their memory"
                " fractions, or accept an outage: unload the model, and then promote."
            )
        return True

    async def _side_by_side(self) -> None:
        await on_every_replica(map(self._bring_up, self._replicas))
        for share in self._schedule.shares if self._has_traffic else ():
            await self._observe_at(share, self._replicas)

    async def _replica_by_replica(self) -> None:
        for done, watcher in enumerate(self._replicas, 1):
            if done == len(self._replicas):  # The old version is about to be on none.
                await self._shift(1)
                await asyncio.sleep(_SETTLE_SECONDS)
            self._replaced.append(watcher)
            await self._control.unload_on(watcher, self._family, self._old)
            await self._bring_up(watcher)
            await self._observe_at(done / len(self._replicas), self._replaced)

    async def _bring_up(self, watcher: ReplicaWatcher) -> None:
        if watcher not in self._had_new:
            plan: LoadPlan = {self._folder.name: [self._new]}
            await self._control.load_on(watcher, plan, self._is_wanted)
        await watcher.refresh(PROBE_SECONDS, self._family)
        await self._check_on(watcher)

    def _is_wanted(self) -> bool:
        rollout = self._fleet.stored.rollouts.get(self._family)
        return bool(rollout and rollout.is_under_way and rollout.candidate == self._new)

    async def _check_on(self, watcher: ReplicaWatcher) -> None:
        if not (membership := self._membership_on(watcher)):
            raise Unavailable("It cannot be served; the server's log says why.")
        model, pool = membership.model, membership.model.pool
        self._baselines.setdefault(pool, (pool.total_requests, pool.failed_requests))
        if isinstance(model, TextModel):
            name = self._route and self._route.live_model.name
            if name and name not in (self._family, *model.card.names):
                raise Conflict(f"It does not answer to the name {name!r}.")
            await smoke_test(model, membership.backend)
        # A tensor model gets no request, as there is no telling what input makes sense to it.
        elif self._route or not await membership.backend.is_ready():
            raise Unavailable("It is not ready, or no longer generates text.")

    async def _observe_at(self, share: float, replicas: Sequence[ReplicaWatcher]) -> None:
        log.info("%s: version %d has %.0f%% of requests", self._family, self._new, share * 100)
        until = time.monotonic() + self._schedule.seconds
        while True:
            await self._shift(share)
            pools = self._baselines.items()
            total = sum(pool.total_requests - before for pool, (before, _) in pools)
            failed = sum(pool.failed_requests - before for pool, (_, before) in pools)
            if failed > total * _TOLERATED_FAILURES:
                raise Unavailable(f"It failed {failed} of {total} requests.")
            if time.monotonic() >= until:
                break
            await asyncio.sleep(min(POLL_SECONDS / 2, until - time.monotonic()))
        for watcher in replicas:
            await self._check_on(watcher)

    async def _undo(self) -> None:
        if has_old := len(self._replaced) < len(self._replicas):
            await self._withdraw()
        for watcher in reversed(self._replicas):
            try:
                if watcher not in self._had_new:
                    await self._control.unload_on(watcher, self._family, self._new)
                if watcher in self._replaced:
                    folder = self._control.folder_of(self._family, self._old)
                    await self._control.load_on(watcher, {folder.name: [self._old]})
                    await watcher.refresh(PROBE_SECONDS, self._family)
                    if not has_old:
                        has_old = True
                        await self._withdraw()
            except ServingError:  # It has been logged, and the rest may work.
                self._has_failed_to_undo = True

    async def _withdraw(self) -> None:
        with contextlib.suppress(Conflict):  # If it was called off, it has no share already.
            await self._shift(0)
        await asyncio.sleep(_SETTLE_SECONDS)

    async def _retire_old(self) -> None:
        """Unloads the old version, unless its policy asks for it. Its replies finish first."""
        repository = self._control.repository
        if self._old in await asyncio.to_thread(kept_versions, repository, self._family, self._new):
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        unloads = (self._control.unload_on(w, self._family, self._old) for w in self._replicas)
        await on_every_replica(unloads)

    def _membership_on(self, watcher: ReplicaWatcher) -> PoolMembership[Any, Any] | None:
        return watcher.membership_of(ModelVersion(self._folder.name, str(self._new)))

    def _begun(self, found: Rollout | None) -> Rollout:
        if found and (found.is_under_way or found.live != self._old):
            raise Conflict("Another promotion has begun.")
        return self._leased(found or Rollout(live=self._old), share=0)

    def _abandoned(self, found: Rollout | None) -> Rollout:
        found = found or Rollout(live=self._old)
        if found.candidate != self._new:
            return found
        # A candidate that an operator had loaded beforehand is no leftover.
        is_clean = self._has_reached_all or self._had_new == self._replicas
        return found.without_candidate() if is_clean else found.expired()

    def _leased(self, rollout: Rollout, **changes: float) -> Rollout:
        lease = {"candidate": self._new, "until": time.time() + _LEASE_SECONDS}
        return rollout.model_copy(update=lease | changes)

    async def _renew_lease(self) -> None:
        with contextlib.suppress(Conflict):
            while True:
                await asyncio.sleep(_LEASE_SECONDS / 4)
                await self._change(self._leased)

    async def _shift(self, share: float) -> None:
        await self._change(lambda rollout: self._leased(rollout, share=share))

    async def _change(self, change: Callable[[Rollout], Rollout]) -> Rollout:
        def if_still_ours(found: Rollout | None) -> Rollout:
            if not found or found.candidate != self._new or not found.is_under_way:
                raise Conflict("The promotion was called off.")
            return change(found)

        return await self._update(if_still_ours)

    async def _update(self, change: Callable[[Rollout | None], Rollout]) -> Rollout:
        with as_conflict():
            repository = self._control.repository
            rollout = await asyncio.to_thread(update_rollout, repository, self._family, change)
        await self._fleet.publish()
        return rollout
