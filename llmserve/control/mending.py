"""Finishes the rollouts that a replica missed, or that a frontend left half done."""

import asyncio
import contextlib
from collections import defaultdict
from typing import NoReturn

from llmserve.backoff import Backoff
from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import POLL_SECONDS
from llmserve.control.model_control import ModelControl, as_conflict
from llmserve.control.smoke_test import gpu_share
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.protocol.errors import ServingError
from llmserve.repository.layout import family_of
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import Rollout, forget_candidate, kept_versions

# After this many polls with no change, every frontend routes by what this one sees.
_QUIET_POLLS = 3


async def mend_rollouts(control: ModelControl) -> NoReturn:
    """Every frontend runs this. They all decide alike, and a repeated load does nothing."""
    menders: dict[str, _Mender] = {}
    try:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            rollouts = {} if control.fleet.is_starting else dict(control.fleet.stored.rollouts)
            for family, rollout in rollouts.items():
                mender = menders.setdefault(family, _Mender(control, family))
                with contextlib.suppress(RepositoryError, OSError):  # The next poll may read it.
                    await mender.poll(rollout)
    finally:
        for mender in menders.values():
            mender.close()


class _Mender:
    """Brings each replica of one model to the live version, a step at a time."""

    def __init__(self, control: ModelControl, family: str) -> None:
        self._control, self._fleet, self._family = control, control.fleet, family
        self._last_seen: object = None
        self._quiet_polls = 0
        self._steps: dict[str, asyncio.Task[None]] = {}
        self._replaced: dict[str, set[int]] = {}
        """Each replica that is being mended had these versions in place of the live one."""
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def poll(self, rollout: Rollout) -> None:
        self._steps = {name: step for name, step in self._steps.items() if not step.done()}
        if not await self._is_due(rollout):
            return
        repository, family = self._control.repository, self._family
        kept = await asyncio.to_thread(kept_versions, repository, family, rollout.live)
        is_finished = True
        for name, watcher in self._fleet.replicas.items():
            surplus = self._surplus(watcher, rollout) - kept
            if not watcher.is_reachable or name in self._steps or self._is_changing(watcher):
                is_finished = False
            elif surplus or self._lacks_live(watcher, rollout):
                is_finished = False
                self._steps[name] = asyncio.create_task(self._step(watcher, rollout, surplus))
            else:
                self._replaced.pop(name, None)
        if is_finished and rollout.candidate is not None:
            await asyncio.to_thread(forget_candidate, repository, family, rollout)

    def close(self) -> None:
        for step in self._steps.values():
            step.cancel()

    async def _is_due(self, rollout: Rollout) -> bool:
        """Says whether there is work that nobody else is doing."""
        replicas = self._fleet.reachable
        is_lacking = any(self._lacks_live(watcher, rollout) for watcher in replicas)
        has_work = is_lacking or self._replaced or rollout.candidate is not None
        is_free = has_work and not await self._control.is_busy(self._family)
        seen = rollout, [self._loaded(watcher) for watcher in replicas]
        self._quiet_polls = self._quiet_polls + 1 if is_free and seen == self._last_seen else 0
        self._last_seen = seen
        return self._quiet_polls >= _QUIET_POLLS

    def _lacks_live(self, watcher: ReplicaWatcher, rollout: Rollout) -> bool:
        if loaded := self._loaded(watcher):
            return rollout.live not in loaded
        # A rolling update empties one replica at a time, and an operator's `unload` empties all.
        has_had_it = any(row.state and family_of(row.name) == self._family for row in watcher.index)
        is_unfinished = rollout.candidate is not None or watcher.replica.name in self._replaced
        return has_had_it and is_unfinished and any(map(self._loaded, self._fleet.reachable))

    def _surplus(self, watcher: ReplicaWatcher, rollout: Rollout) -> set[int]:
        """Returns the versions that a rollout has left behind, but none that an operator loaded."""
        left = {rollout.candidate, *self._replaced.get(watcher.replica.name, ())} - {rollout.live}
        return {version for version in self._loaded(watcher) if version in left}

    async def _step(self, watcher: ReplicaWatcher, rollout: Rollout, surplus: set[int]) -> None:
        name, live = watcher.replica.name, rollout.live
        try:
            with as_conflict():
                if live not in self._loaded(watcher):
                    await self._load(watcher, rollout)
                elif self._serves(watcher, live):
                    await self._unload(watcher, surplus)
            self._backoffs.pop(name, None)
        except ServingError as error:
            seconds = self._backoffs[name].after_failure()
            failure = "%s: cannot mend %s, and will try again in %g s: %s"
            log.warning(failure, self._family, name, seconds, error.message)
            await asyncio.sleep(seconds)
        await watcher.refresh(wait_seconds=0)

    async def _load(self, watcher: ReplicaWatcher, rollout: Rollout) -> None:
        loaded, name, live = self._loaded(watcher), watcher.replica.name, rollout.live
        # Beside a version that the rollout names, any other is one that an operator loaded.
        replaced = loaded & {rollout.previous, rollout.candidate} or loaded
        self._replaced.setdefault(name, set()).update(replaced)
        folder = await asyncio.to_thread(self._control.folder_of, self._family, live)
        if self._is_on_gpu() and await asyncio.to_thread(self._gpu_share, {live, *loaded}) > 1:
            if loaded and not self._can_spare(watcher, live):
                return
            await self._unload(watcher, loaded)
        log.info("%s: loading the live version, %d, on %s", self._family, live, name)
        await self._control.load_on(watcher, {folder.name: [live]})

    async def _unload(self, watcher: ReplicaWatcher, versions: set[int]) -> None:
        for version in versions:
            log.info("%s: unloading version %d on %s", self._family, version, watcher.replica.name)
            await self._control.unload_on(watcher, self._family, version)

    def _can_spare(self, watcher: ReplicaWatcher, live: int) -> bool:
        """Says whether the model would be served no worse without this replica."""
        replicas = self._fleet.reachable
        is_served = self._fleet.registry.live_version(self._family) is not None
        if not is_served or any(self._serves(other, live) for other in replicas):
            return True
        # The candidate stands in for the live version. Every frontend picks the same replica.
        holders = sorted(other.replica.name for other in replicas if self._loaded(other))
        return len(holders) > 1 and holders[0] == watcher.replica.name

    def _is_on_gpu(self) -> bool:
        states = (pair for w in self._fleet.reachable for pair in w.state.versions.items())
        texts = (state.text for model, state in states if family_of(model.name) == self._family)
        return any(text and text.card.on_gpu for text in texts)

    def _gpu_share(self, versions: set[int]) -> float:
        folders = stored_versions(self._control.repository, self._family)
        return round(sum(gpu_share(folders[v], v) for v in versions if v in folders), 6)

    def _serves(self, watcher: ReplicaWatcher, version: int) -> bool:
        models = (m for m in watcher.state.versions if family_of(m.name) == self._family)
        return any(int(m.version) == version and watcher.membership_of(m) for m in models)

    def _loaded(self, watcher: ReplicaWatcher) -> set[int]:
        return watcher.versions_of(self._family, "READY")

    def _is_changing(self, watcher: ReplicaWatcher) -> bool:
        return bool(watcher.versions_of(self._family, "LOADING", "UNLOADING"))
