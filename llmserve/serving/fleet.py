"""Every replica's models and the repository's rollouts, made into the one catalog."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import family_of
from llmserve.repository.rollout import Rollout, read_rollout
from llmserve.serving.catalog import Absence, Catalog, Family
from llmserve.serving.discovery import Discovery, Tracked
from llmserve.serving.loading import failures_in
from llmserve.serving.model import ServedModel
from llmserve.serving.offering import Offering
from llmserve.serving.replica import Replica
from llmserve.serving.shelf import Shelf

log = logging.getLogger("llmserve")

POLL_SECONDS = 1
_SEE_THE_LOG = "it failed to load, and the server's log says why"


class Fleet:
    def __init__(self, catalog: Catalog, offering: Offering) -> None:
        self.catalog = catalog
        self.repository = offering.profiles.repository
        self.replicas: dict[str, Discovery] = {}
        self.rollouts: dict[str, Rollout] = {}
        self.faults: dict[str, str] = {}
        """By model, for the operator."""
        self.unloadable: dict[str, str] = {}
        """Models that were never given to Triton, and why."""
        self._offering = offering
        self._names: dict[str, list[str]] = {}
        self._expected: set[str] = set()
        self._unreadable: dict[str, str] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._is_following = self._is_closed = False
        self._publishing = asyncio.Lock()

    def join(self, replica: Replica) -> None:
        self.replicas[replica.name] = Discovery(replica, self._offering, self.publish)
        if self._is_following:
            self.follow()

    async def leave(self, name: str) -> None:
        """Returns once its replies have ended."""
        discovery = self.replicas.pop(name)
        if follower := self._followers.pop(name, None):
            follower.cancel()
        discovery.withdraw()
        try:
            await self.publish()
            while not discovery.is_idle:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
        finally:
            discovery.close()

    def follow(self) -> None:
        """Each replica by itself, so that one which hangs delays news of no other."""

        async def poll(discovery: Discovery) -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await discovery.refresh(patience=0)
                await self.publish()

        self._is_following = True
        for name in self.replicas.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(poll(self.replicas[name]))

    async def refresh(self, patience: float | None = None) -> None:
        await asyncio.gather(*(each.refresh(patience) for each in self.replicas.values()))
        await self.publish()

    def close(self) -> None:
        self._is_closed = True
        self.catalog.replace({})
        self.catalog.unavailable = "The server is shutting down."
        for follower in self._followers.values():
            follower.cancel()
        for discovery in self.replicas.values():
            discovery.close()

    @property
    def reachable(self) -> list[Discovery]:
        return [each for each in self.replicas.values() if each.is_reachable]

    async def publish(self) -> None:
        async with self._publishing:
            rows = (row for each in self.replicas.values() for row in each.index)
            known = {family_of(name): name for name in [*(r.name for r in rows), *self.unloadable]}
            await asyncio.to_thread(self._read_repository, known, self._offering.shelves)
            if not self._is_closed:
                self._publish()

    def _read_repository(self, known: dict[str, str], shelves: list[Shelf]) -> None:
        for shelf in shelves:
            shelf.look()
        for family, name in known.items():
            if family not in self._names:
                profile = self._offering.profiles.of_unloaded(name)
                self._names[family] = [*profile.names, *profile.aliases]
            try:
                if self.repository and (rollout := read_rollout(self.repository, family)):
                    self.rollouts[family] = rollout
                else:
                    self.rollouts.pop(family, None)
                self._unreadable.pop(family, None)
            except RepositoryError as error:  # What was last read still holds.
                self._unreadable[family] = str(error)

    def _publish(self) -> None:
        replicas = self.reachable or list(self.replicas.values())
        tracked: dict[str, list[Tracked]] = defaultdict(list)
        for discovery in replicas:
            for model, each in discovery.tracked.items():
                tracked[family_of(model.name)].append(each)
        reasons, faults = dict(self._reasons(replicas)), self._faults(replicas)
        families = {}
        for key, found in tracked.items():
            if isinstance(family := self._family(key, found), Family):
                families[key] = family
                self._names[key] = family.versions[family.live][0].card.names
            else:
                reasons[key] = family
        absent = {k: Absence([*self._names.get(k, ()), k], why) for k, why in reasons.items()}
        faults |= self.catalog.replace(families, absent)
        for name, fault in faults.items():
            if self._is_following and self.faults.get(name) != fault:
                log.warning("Not serving %s: %s", name, fault)
        self.faults = faults
        if self.reachable:
            self.catalog.unavailable = None
        elif not self.catalog.families and all(each.is_reachable is False for each in replicas):
            self.catalog.unavailable = "Triton cannot be reached."

    def _family(self, key: str, found: list[Tracked]) -> Family | str:
        """Or else why it cannot be served."""
        versions: dict[int, list[ServedModel]] = defaultdict(list)
        for model in dict.fromkeys(each.offer.model for each in found if each.offer):
            versions[model.version].append(model)
        if not versions:
            reasons = (each.told or _SEE_THE_LOG for each in found if each.fault)
            return next(reasons, "it is loading")
        if key in self._unreadable and key not in self.rollouts:
            return _SEE_THE_LOG
        rollout = self.rollouts.get(key) or Rollout(live=max(versions))
        # This frontend may not have caught up with one that has just promoted a version.
        is_behind = any(int(each.basis.loaded.model.version) == rollout.live for each in found)
        stand_ins = [rollout.candidate] * bool(rollout.share) + [rollout.previous] * is_behind
        live = next((each for each in (rollout.live, *stand_ins) if each in versions), None)
        if live is None:
            return f"its promoted version, {rollout.live}, is not loaded"
        is_hidden = all(each.basis.is_inner for each in found)
        share = rollout.share if rollout.is_under_way else 0
        return Family(dict(versions), live, rollout.candidate, share, is_hidden)

    def _reasons(self, replicas: Iterable[Discovery]) -> Iterator[tuple[str, str]]:
        """For the models that should be there. One that was unloaded on purpose is not."""
        rows = [row for each in replicas for row in each.index]
        unloaded = {r.name for r in rows if r.state == "UNLOADING" or r.reason == "unloaded"}
        self._expected.update(self.catalog.families)
        self._expected.difference_update(map(family_of, unloaded))
        yield from ((family, "its Triton has lost it") for family in self._expected)
        yield from ((family_of(n), _SEE_THE_LOG) for n in failures_in(rows) | self.unloadable)
        yield from ((family_of(r.name), "it is loading") for r in rows if r.state == "LOADING")

    def _faults(self, replicas: Iterable[Discovery]) -> dict[str, str]:
        faults = self.unloadable | self._unreadable
        for discovery in replicas:
            faults |= failures_in(discovery.index)
            for model, each in discovery.tracked.items():
                if each.fault:
                    faults[model.name] = str(each.fault) or repr(each.fault)
            for family, rollout in self.rollouts.items():
                loaded = {int(v) for name, v in discovery.tracked if family_of(name) == family}
                if loaded and rollout.live not in loaded and not rollout.is_under_way:
                    lack = f"it lacks version {rollout.live}, which `llmserve models load` loads"
                    faults[f"{family} on {discovery.replica.name}"] = lack
        return faults
