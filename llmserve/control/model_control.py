"""Loads and unloads models on every replica, at an operator's request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import Fleet
from llmserve.control.loading import loaded_versions, set_versions, unload
from llmserve.control.loads import STOP_SECONDS, Check, Loads, LoadStopped
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.protocol.errors import Conflict, InvalidRequest, ModelNotFound, Unavailable
from llmserve.repository.layout import family_of, folder_name, newest_of_each_family
from llmserve.repository.reader import stored_versions
from llmserve.repository.rollout import (
    LoadPlan,
    Rollout,
    forget_candidate,
    plan_for,
    update_rollout,
)
from llmserve.triton.base import ModelState, unwrap_reason
from llmserve.triton.errors import TritonError

PROBE_SECONDS = 300
_POLL_SECONDS = 0.25
_NOT_IN_EXPLICIT_MODE = "explicit model load / unload is not allowed"


class ModelControl:
    def __init__(self, fleet: Fleet, check: Check, loads: Loads | None = None) -> None:
        self.fleet = fleet
        self.loads = loads or Loads(fleet.repository)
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
                await asyncio.to_thread(self._pin_live_version, family, live, version)
            is_first = not self._versions(family, "READY")
            await on_every_replica(self.load_on(watcher, plan) for watcher in lacking)
            stored = self.fleet.stored.rollouts.get(family)
            if version is not None and is_first and stored and stored.live != version:
                # Otherwise mending would swap it for the version that the operator unloaded.
                chosen = Rollout(live=version, previous=stored.live)
                await asyncio.to_thread(update_rollout, self.repository, family, lambda _: chosen)

    async def unload(self, name: str, version: int | None = None) -> None:
        """Unloads a model or a version, and calls off its load if that is still under way."""
        if (model := self.fleet.registry.table.listed.get(name)) and model.adapter:
            message = f"{name!r} is an adapter, so use `llmserve models unload-adapter`."
            raise InvalidRequest(message, param="model")
        family = await self.find(name)
        if self._is_being_promoted(family):
            raise Conflict(f"The model {name!r} is already being promoted. Roll it back first.")
        live = self.fleet.registry.live_version(family)
        if version is not None and version == live and len(self._versions(family, "READY")) > 1:
            raise Conflict(f"Version {version} has the traffic. Promote another first.")
        async with self.loads.flags.raised("unload", family, version):
            was_loading = await self._wait_for_loads(family, version)
            async with self.exclusive(name):
                loaded = self._versions(family, "READY")
                if not (was_loading or (loaded if version is None else version in loaded)):
                    raise InvalidRequest(f"The model {name!r} is not loaded.", param="model")
                replicas = self.fleet.reachable
                await on_every_replica(self.unload_on(w, family, version) for w in replicas)
                stored = self.fleet.stored.rollouts.get(family)
                if version is None and stored and stored.candidate is not None:
                    # While a rollout looks unfinished, mending would load the model again.
                    await asyncio.to_thread(forget_candidate, self.repository, family, stored)

    async def _wait_for_loads(self, family: str, version: int | None) -> bool:
        """Waits for the loads that have been called off to end, and says if there were any."""

        def is_loading() -> bool:
            loading = self._versions(family, "LOADING")
            return bool(loading) if version is None else version in loading

        was_loading = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                # Triton does not list a load while the model's packages are being installed.
                while is_loading() or await self.is_busy(family):
                    was_loading = True
                    await asyncio.sleep(_POLL_SECONDS)
        if is_loading():
            raise Conflict(f"Triton cannot interrupt the load of {family!r}. Wait, or restart it.")
        return was_loading

    async def is_busy(self, family: str) -> bool:
        """Says whether any frontend is loading, unloading or promoting the family."""
        is_known = family in self._busy or self._is_being_promoted(family)
        return is_known or await self.loads.flags.is_raised("busy", family)

    def _is_being_promoted(self, family: str) -> bool:
        rollout = self.fleet.stored.rollouts.get(family)
        return bool(rollout and rollout.is_under_way)

    @contextlib.asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[str]:
        """Yields the family that `name` belongs to, and refuses other control requests for it."""
        family = await self.find(name)
        if family in self._busy or self._is_being_promoted(family):
            raise Conflict(f"The model {name!r} is already being loaded, unloaded or promoted.")
        self._busy.add(family)
        try:
            async with self.loads.flags.raised("busy", family):
                with as_conflict():
                    yield family
        finally:
            self._busy.remove(family)
            await self.fleet.refresh(PROBE_SECONDS, family)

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

    def _pin_live_version(self, family: str, live: int, version: int) -> None:
        """Pins the traffic to the live version, or loading a newer one would move it."""

        def change(found: Rollout | None) -> Rollout:
            if found and found.candidate == version and not found.is_under_way:
                return found.without_candidate()  # Otherwise it would be unloaded as a leftover.
            return found or Rollout(live=live)

        update_rollout(self.repository, family, change)

    async def load_on(
        self, watcher: ReplicaWatcher, plan: LoadPlan, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        triton, failures = watcher.replica.triton, []
        for name, versions in plan.items():
            self.fleet.stored.unloadable.pop(name, None)
            what = f"The model {name!r} failed to load"
            try:
                await self.loads.load(triton, name, versions, self._check, is_wanted)
            except LoadStopped as error:
                raise Unavailable(f"{what}: {error}.", param="model") from error
            except (TritonError, RepositoryError) as error:
                failures.append(_failure(what, watcher, unwrap_reason(str(error))))
        if failures:
            raise failures[0]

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

    def _versions(self, family: str, state: str) -> set[int]:
        return {v for watcher in self.fleet.reachable for v in watcher.versions_of(family, state)}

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
        adapters: dict[int, dict[str, list[str]]] = {}
        for version, models in route.versions.items() if route else ():
            for member in (member for model in models for member in model.pool.members):
                for name in member.adapters or ():
                    adapters.setdefault(version, {}).setdefault(name, []).append(member.replica)
        under_way = rollout if rollout and rollout.is_under_way else None
        return {
            "id": route.live_model.name if route else family,
            "live": rollout.live if rollout else self.fleet.registry.live_version(family),
            "previous": rollout and rollout.previous,
            "candidate": under_way and under_way.candidate,
            "share": under_way.share if under_way else 0,
            "versions": [
                {"version": v, "replicas": states[v]}
                | ({"adapters": adapters[v]} if v in adapters else {})
                for v in sorted(states)
            ],
        }


async def on_every_replica(operations: Iterable[Awaitable[None]]) -> None:
    """Lets all the operations end before it raises the first error, so none is left running."""
    results = await asyncio.gather(*operations, return_exceptions=True)
    if error := next(filter(None, results), None):
        raise error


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
