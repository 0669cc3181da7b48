"""Loads and unloads models on every replica, at an operator's request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import Fleet
from llmserve.control.loading import load_all, loaded_versions, set_versions, unload
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.protocol.errors import Conflict, InvalidRequest, ModelNotFound, Unavailable
from llmserve.repository.layout import family_of, folder_name, newest_of_each_family
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import LoadPlan, Rollout, plan_for, update_rollout
from llmserve.triton.base import ModelState
from llmserve.triton.errors import TritonError

_PROBE_SECONDS = 300
_NOT_IN_EXPLICIT_MODE = "explicit model load / unload is not allowed"


class ModelControl:
    def __init__(self, fleet: Fleet, check: Callable[[LoadPlan], dict[str, str]]) -> None:
        """`check` returns the reason for each model in a plan that would fail to load."""
        self.fleet = fleet
        self._check = check
        self._busy: set[str] = set()

    async def describe(self) -> list[dict[str, Any]]:
        await self.fleet.refresh(wait_seconds=0)
        families = sorted({family_of(row.name) for row in self._rows()})
        return [await asyncio.to_thread(self._describe, family) for family in families]

    async def load(self, name: str, version: int | None = None) -> None:
        async with self.exclusive(name) as family:
            plan = await asyncio.to_thread(self._plan, family, version)
            lacking = [watcher for watcher in self.fleet.reachable if _lacks(watcher, plan)]
            if not lacking:
                raise InvalidRequest(f"The model {name!r} is already loaded.", param="model")
            live = self.fleet.registry.live_version(family)
            if version is not None and live is not None:
                await asyncio.to_thread(self._pin_live_version, family, live)
            await asyncio.gather(*(self.load_on(watcher, plan) for watcher in lacking))

    async def unload(self, name: str, version: int | None = None) -> None:
        if (model := self.fleet.registry.table.listed.get(name)) and model.adapter:
            message = f"{name!r} is an adapter, which unloads with its model."
            raise InvalidRequest(message, param="model")
        async with self.exclusive(name) as family:
            loaded = {int(row.version) for row in self._rows(family) if row.state == "READY"}
            if not (loaded if version is None else version in loaded):
                raise InvalidRequest(f"The model {name!r} is not loaded.", param="model")
            live = self.fleet.registry.live_version(family)
            if version is not None and version == live and len(loaded) > 1:
                raise Conflict(f"Version {version} has the traffic. Promote another first.")
            unloads = (self.unload_on(watcher, family, version) for watcher in self.fleet.reachable)
            await asyncio.gather(*unloads)

    @contextlib.asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[str]:
        """Yields the family that `name` belongs to, and refuses other control requests for it."""
        family = await self.find(name)
        rollout = self.fleet.stored.rollouts.get(family)
        if family in self._busy or (rollout and rollout.is_under_way):
            raise Conflict(f"The model {name!r} is already being loaded, unloaded or promoted.")
        self._busy.add(family)
        try:
            with as_conflict():
                yield family
        finally:
            self._busy.remove(family)
            await self.fleet.refresh(_PROBE_SECONDS)

    async def find(self, name: str) -> str:
        """Returns a name's family. Only families that Triton lists pass, so none is a path."""
        await self.fleet.refresh(wait_seconds=0)
        if not self.fleet.reachable:
            raise Unavailable("Triton cannot be reached.")
        for family in (self.fleet.registry.family_of(name), name, folder_name(name)):
            if family and self._rows(family):
                if family_of(name) != name:
                    raise InvalidRequest("Give the version apart from the name.", param="model")
                return family
        raise ModelNotFound(f"The repository has no model {name[:200]!r}.", param="model")

    @property
    def repository(self) -> Path:
        if not self.fleet.repository:
            raise Conflict("Versions need --model-repository: the one that the replicas share.")
        return self.fleet.repository

    def folder_of(self, family: str, version: int) -> Path:
        if not (folder := stored_versions(self.repository, family).get(version)):
            raise ModelNotFound(f"The model {family!r} has no version {version}.", param="version")
        return folder

    def _pin_live_version(self, family: str, live: int) -> None:
        """Pins the traffic to the live version, or loading a newer one would move it."""
        update_rollout(self.repository, family, lambda found: found or Rollout(live=live))

    async def load_on(self, watcher: ReplicaWatcher, plan: LoadPlan) -> None:
        for name in plan:
            self.fleet.stored.unloadable.pop(name, None)
        errors = await asyncio.to_thread(self._check, plan)
        errors = errors or await load_all(watcher.replica.triton, plan, self.fleet.repository)
        if errors:
            name, reason = next(iter(errors.items()))
            raise _failure(f"The model {name!r} failed to load", watcher, reason)

    async def unload_on(self, watcher: ReplicaWatcher, family: str, version: int | None) -> None:
        triton = watcher.replica.triton
        try:
            for name in {row.name for row in watcher.index if family_of(row.name) == family}:
                loaded = await loaded_versions(triton, name)
                if version in loaded and len(loaded) > 1:
                    await set_versions(triton, self.repository / name, loaded - {version})
                elif version in loaded or (loaded and version is None):
                    await unload(triton, name)
        except TritonError as error:
            what = f"The model {family!r} could not be unloaded"
            raise _failure(what, watcher, str(error)) from error

    def _rows(self, family: str | None = None) -> list[ModelState]:
        rows = (row for watcher in self.fleet.reachable for row in watcher.index)
        return [row for row in rows if family in (None, family_of(row.name))]

    def _plan(self, family: str, version: int | None) -> LoadPlan:
        if version is not None:
            return {self.folder_of(family, version).name: [version]}
        if self.fleet.repository and (plan := plan_for(self.fleet.repository, family)):
            return plan
        return dict.fromkeys(newest_of_each_family(row.name for row in self._rows(family)))

    def _describe(self, family: str) -> dict[str, Any]:
        repository, route = self.fleet.repository, self.fleet.registry.table.text.get(family)
        rollout = self.fleet.stored.rollouts.get(family)
        stored = stored_versions(repository, family) if repository else {}
        states: dict[int, dict[str, str]] = {version: {} for version in stored}
        for watcher in self.fleet.reachable:
            for row in watcher.index:
                if family_of(row.name) == family and row.state and row.reason != "unloaded":
                    state = row.state.lower().replace("unavailable", "failed")
                    states.setdefault(int(row.version), {})[watcher.replica.name] = state
        under_way = rollout if rollout and rollout.is_under_way else None
        return {
            "id": route.live_model.name if route else family,
            "live": rollout.live if rollout else self.fleet.registry.live_version(family),
            "previous": rollout and rollout.previous,
            "candidate": under_way and under_way.candidate,
            "share": under_way.share if under_way else 0,
            "versions": [{"version": v, "replicas": states[v]} for v in sorted(states)],
        }


def _lacks(watcher: ReplicaWatcher, plan: LoadPlan) -> bool:
    ready = [row for row in watcher.index if row.state == "READY"]
    for name, versions in plan.items():
        loaded = {int(row.version) for row in ready if row.name == name}
        if not (loaded and loaded.issuperset(versions or ())):
            return True
    return False


def _failure(what: str, watcher: ReplicaWatcher, reason: str) -> Conflict | Unavailable:
    """Logs Triton's reason, which may hold paths, and returns an error for the client."""
    if _NOT_IN_EXPLICIT_MODE in reason:
        return Conflict(f"{what}: its Triton must run with --model-control-mode explicit.")
    log.error("%s on %s: %s", what, watcher.replica.name, reason)
    return Unavailable(f"{what}; the server's log says why.", param="model")


@contextlib.contextmanager
def as_conflict() -> Iterator[None]:
    try:
        yield
    except RepositoryError as error:
        raise Conflict(f"The repository does not allow it: {error}.") from error
