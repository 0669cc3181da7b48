"""Watches every replica and the repository's rollouts, and keeps the routing table current."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.loader import ModelLoader, Replica
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.repository.layout import family_of
from llmserve.repository.rollout import read_rollout
from llmserve.retrieval.catalogue import Catalogue
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.table import RepositoryState, RoutingTable, build_routes

POLL_SECONDS = 1


class Fleet:
    def __init__(
        self, registry: ModelRegistry, loader: ModelLoader, lora_separator: str | None = None
    ) -> None:
        self.registry = registry
        self.repository = loader.profiles.repository
        self.stored = RepositoryState()
        self.replicas: dict[str, ReplicaWatcher] = {}
        self.is_starting = False
        self._loader = loader
        self.lora_separator = lora_separator
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._is_polling = self._is_closed = False
        self._publishing = asyncio.Lock()

    @property
    def reachable(self) -> list[ReplicaWatcher]:
        return [watcher for watcher in self.replicas.values() if watcher.is_reachable]

    def join(self, replica: Replica) -> None:
        self.replicas[replica.name] = ReplicaWatcher(replica, self._loader, self.publish)
        if self._is_polling:
            self.start_polling()

    async def leave(self, name: str) -> None:
        """Takes a replica out of service, and returns once its replies have ended."""
        watcher = self.replicas.pop(name)
        if poller := self._pollers.pop(name, None):
            poller.cancel()
        watcher.drain()
        try:
            await self.publish()
            while not watcher.is_idle:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
        finally:
            watcher.close()

    def start_polling(self) -> None:
        """Polls each replica in a task of its own, so that one which hangs delays no other."""

        async def poll(watcher: ReplicaWatcher) -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await watcher.refresh(wait_seconds=0)
                await self.publish()

        self._is_polling = True
        for name in self.replicas.keys() - self._pollers.keys():
            self._pollers[name] = asyncio.create_task(poll(self.replicas[name]))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Serves each model as soon as it has loaded, while the server as a whole is not ready."""
        self.is_starting = True
        self.start_polling()
        yield
        self.is_starting = False
        self._replace_table(is_first=True)

    async def refresh(self, wait_seconds: float | None = None, family: str | None = None) -> None:
        watchers = self.replicas.values()
        await asyncio.gather(*(watcher.refresh(wait_seconds, family) for watcher in watchers))
        await self.publish()

    def close(self) -> None:
        self._is_closed = True
        self.registry.table = RoutingTable()
        self.registry.outage = "The server is shutting down."
        for poller in self._pollers.values():
            poller.cancel()
        for watcher in self.replicas.values():
            watcher.close()

    async def publish(self) -> None:
        """Reads the repository again, and gives the registry a new routing table."""
        async with self._publishing:
            names = [row.name for watcher in self.replicas.values() for row in watcher.index]
            known = {family_of(name): name for name in [*names, *self.stored.unloadable]}
            await asyncio.to_thread(self._read_repository, known, self._loader.catalogues)
            if not self._is_closed:
                self._replace_table()

    def _read_repository(self, known: dict[str, str], catalogues: list[Catalogue]) -> None:
        stored = self.stored
        for catalogue in catalogues:
            catalogue.reload_if_changed()
        for family, name in known.items():
            if family not in stored.public_names:
                profile = self._loader.profiles.of_unloaded(name)
                stored.public_names[family] = [*profile.names, *profile.aliases]
            try:
                if self.repository and (rollout := read_rollout(self.repository, family)):
                    stored.rollouts[family] = rollout
                else:
                    stored.rollouts.pop(family, None)
                stored.rollout_errors.pop(family, None)
            except RepositoryError as error:  # The rollout that was last read still holds.
                stored.rollout_errors[family] = str(error)

    def _replace_table(self, *, is_first: bool = False) -> None:
        watchers = self.reachable or list(self.replicas.values())
        # Which model gets a contested name must not depend on which of them loaded sooner.
        previous = RoutingTable() if is_first or self.is_starting else self.registry.table
        states = [watcher.state for watcher in watchers]
        table = build_routes(states, self.stored, previous, time.time(), self.lora_separator)
        self.registry.table = table
        if self.is_starting:
            return
        for name, error in table.errors.items():
            if self._is_polling and previous.errors.get(name) != error:
                log.warning("Not serving %s: %s", name, error)
        if self.reachable:
            self.registry.outage = None
        elif not table.kserve and all(watcher.is_reachable is False for watcher in watchers):
            self.registry.outage = "Triton cannot be reached."
