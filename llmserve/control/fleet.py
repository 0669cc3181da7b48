"""Every replica's models and the repository's rollouts, made into the one catalog."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from llmserve.backends.tensors import TensorBackend
from llmserve.control.discovery import ReplicaWatcher, Tracked
from llmserve.control.loader import ModelLoader
from llmserve.control.loading import failures_in
from llmserve.control.replica import Replica
from llmserve.repository.errors import RepositoryError
from llmserve.repository.layout import family_of
from llmserve.repository.rollout import Rollout, read_rollout
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.registry import Absence, Family, ModelRegistry
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import TextModel

log = logging.getLogger("llmserve")

POLL_SECONDS = 1
_SEE_THE_LOG = "it failed to load, and the server's log says why"


class _Split(NamedTuple):
    live: int
    candidate: int | None
    share: float


class Fleet:
    def __init__(self, registry: ModelRegistry, loader: ModelLoader) -> None:
        self.registry = registry
        self.repository = loader.profiles.repository
        self.replicas: dict[str, ReplicaWatcher] = {}
        self.rollouts: dict[str, Rollout] = {}
        self.faults: dict[str, str] = {}
        """By model, for the operator."""
        self.unloadable: dict[str, str] = {}
        """Models that were never given to Triton, and why."""
        self._loader = loader
        self._names: dict[str, list[str]] = {}
        self._expected: set[str] = set()
        self._unreadable: dict[str, str] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._is_following = self._is_closed = False
        self._publishing = asyncio.Lock()

    def join(self, replica: Replica) -> None:
        self.replicas[replica.name] = ReplicaWatcher(replica, self._loader, self.publish)
        if self._is_following:
            self.follow()

    async def leave(self, name: str) -> None:
        """Returns once its replies have ended."""
        watcher = self.replicas.pop(name)
        if follower := self._followers.pop(name, None):
            follower.cancel()
        watcher.withdraw()
        try:
            await self.publish()
            while not watcher.is_idle:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
        finally:
            watcher.close()

    def follow(self) -> None:
        """Each replica by itself, so that one which hangs delays news of no other."""

        async def poll(watcher: ReplicaWatcher) -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await watcher.refresh(wait_seconds=0)
                await self.publish()

        self._is_following = True
        for name in self.replicas.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(poll(self.replicas[name]))

    async def refresh(self, wait_seconds: float | None = None) -> None:
        await asyncio.gather(*(each.refresh(wait_seconds) for each in self.replicas.values()))
        await self.publish()

    def close(self) -> None:
        self._is_closed = True
        self.registry.replace({})
        self.registry.hosted = {}
        self.registry.unavailable = "The server is shutting down."
        for follower in self._followers.values():
            follower.cancel()
        for watcher in self.replicas.values():
            watcher.close()

    @property
    def reachable(self) -> list[ReplicaWatcher]:
        return [each for each in self.replicas.values() if each.is_reachable]

    async def publish(self) -> None:
        async with self._publishing:
            rows = (row for each in self.replicas.values() for row in each.index)
            known = {family_of(name): name for name in [*(r.name for r in rows), *self.unloadable]}
            await asyncio.to_thread(self._read_repository, known, self._loader.catalogues)
            if not self._is_closed:
                self._publish()

    def _read_repository(self, known: dict[str, str], catalogues: list[Catalogue]) -> None:
        for catalogue in catalogues:
            catalogue.look()
        for family, name in known.items():
            if family not in self._names:
                profile = self._loader.profiles.of_unloaded(name)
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
        for watcher in replicas:
            for model, each in watcher.tracked.items():
                tracked[family_of(model.name)].append(each)
        reasons, faults = dict(self._reasons(replicas)), self._faults(replicas)
        families = {}
        for key, found in tracked.items():
            if isinstance(family := self._family(key, found), Family):
                families[key] = family
                self._names[key] = family.versions[family.live][0].card.names
            else:
                reasons[key] = family
        self.registry.hosted = {}
        for key, versions in _hosted(replicas).items():
            if isinstance(split := self._split(key, versions, versions), str):
                reasons.setdefault(key, split)
            else:
                self.registry.hosted[key] = TensorModel(versions, *split)
        absent = {k: Absence([*self._names.get(k, ()), k], why) for k, why in reasons.items()}
        faults |= self.registry.replace(families, absent)
        for name, fault in faults.items():
            if self._is_following and self.faults.get(name) != fault:
                log.warning("Not serving %s: %s", name, fault)
        self.faults = faults
        if self.reachable:
            self.registry.unavailable = None
        elif not self.registry.hosted and all(each.is_reachable is False for each in replicas):
            self.registry.unavailable = "Triton cannot be reached."

    def _family(self, key: str, found: list[Tracked]) -> Family | str:
        """Or else why it cannot be served."""
        versions: dict[int, list[TextModel]] = defaultdict(list)
        for model in dict.fromkeys(each.offer.model for each in found if each.offer):
            versions[model.version].append(model)
        if not versions:
            reasons = (each.told or _SEE_THE_LOG for each in found if each.fault)
            return next(reasons, "it is loading")
        loaded = [int(each.basis.loaded.model.version) for each in found]
        if isinstance(split := self._split(key, versions, loaded), str):
            return split
        return Family(dict(versions), *split, all(each.basis.is_inner for each in found))

    def _split(self, key: str, ready: Collection[int], loaded: Collection[int]) -> _Split | str:
        """How a family's traffic is shared among its versions, or else why it cannot be."""
        if key in self._unreadable and key not in self.rollouts:
            return _SEE_THE_LOG
        rollout = self.rollouts.get(key) or Rollout(live=max(ready))
        # This frontend may not have caught up with one that has just promoted a version.
        is_behind = rollout.live in loaded
        stand_ins = [rollout.candidate] * bool(rollout.share) + [rollout.previous] * is_behind
        live = next((each for each in (rollout.live, *stand_ins) if each in ready), None)
        if live is None:
            return f"its promoted version, {rollout.live}, is not loaded"
        return _Split(live, rollout.candidate, rollout.share if rollout.is_under_way else 0)

    def _reasons(self, replicas: Iterable[ReplicaWatcher]) -> Iterator[tuple[str, str]]:
        """For the models that should be there. One that was unloaded on purpose is not."""
        rows = [row for each in replicas for row in each.index]
        unloaded = {r.name for r in rows if r.state == "UNLOADING" or r.reason == "unloaded"}
        self._expected.update(self.registry.families, self.registry.tensor_models)
        self._expected.difference_update(map(family_of, unloaded))
        yield from ((family, "its Triton has lost it") for family in self._expected)
        yield from ((family_of(n), _SEE_THE_LOG) for n in failures_in(rows) | self.unloadable)
        yield from ((family_of(r.name), "it is loading") for r in rows if r.state == "LOADING")

    def _faults(self, replicas: Iterable[ReplicaWatcher]) -> dict[str, str]:
        faults = self.unloadable | self._unreadable
        for watcher in replicas:
            faults |= failures_in(watcher.index)
            for model, each in watcher.tracked.items():
                if each.fault:
                    faults[model.name] = str(each.fault) or repr(each.fault)
            for family, rollout in self.rollouts.items():
                loaded = {int(v) for name, v in watcher.hosted if family_of(name) == family}
                if loaded and rollout.live not in loaded and not rollout.is_under_way:
                    lack = f"it lacks version {rollout.live}, which `llmserve models load` loads"
                    faults[f"{family} on {watcher.replica.name}"] = lack
        return faults


def _hosted(replicas: Iterable[ReplicaWatcher]) -> dict[str, dict[int, list[TensorBackend]]]:
    families: dict[str, dict[int, list[TensorBackend]]] = defaultdict(dict)
    for watcher in replicas:
        for model, each in watcher.hosted.items():
            families[family_of(model.name)].setdefault(each.version, []).append(each)
    return families
