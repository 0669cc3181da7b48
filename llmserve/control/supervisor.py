"""Keeping a Triton of our own running, with the models that it had. Relays restart engines."""

import asyncio
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from llmserve.backoff import Backoff
from llmserve.control.loading import load_all, loaded_versions, set_versions
from llmserve.repository.errors import RepositoryError
from llmserve.triton.base import ModelVersion, Triton
from llmserve.triton.errors import TritonError
from llmserve.triton.launch import Launch
from llmserve.triton.process import TritonProcess
from llmserve.triton.stubs import find_stubs, is_running

log = logging.getLogger("llmserve")

_TICK_SECONDS = 0.25
_TICKS_PER_LOOK = 4
_SILENT_LOOKS = 3
_HOPELESS_AFTER = 3


class Supervisor:
    def __init__(
        self, triton: Triton, process: TritonProcess | None, launch: Launch, repository: Path
    ) -> None:
        """Without a `process`, Triton is embedded in this one."""
        self.on_dead_stub: Callable[[ModelVersion], None] = lambda _: None
        self._triton = triton
        self._process = process
        self._launch = launch
        self._repository = repository
        self._loaded: set[ModelVersion] = set()
        self._missing: dict[str, list[int]] = {}
        """What a restart has yet to bring back."""
        self._stubs: dict[int, ModelVersion] = {}
        self._repairs: dict[str, asyncio.Task[None]] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            try:
                await self._watch()
            except TritonError as error:
                death = error
            finally:
                while self._repairs:
                    self._repairs.popitem()[1].cancel()
            await self._revive(death, backoff)

    def drain(self) -> Callable[[], bool]:
        """Has Triton finish what it is running, and returns the test of whether it has."""
        process = self._process
        assert process
        process.drain()
        # Its gRPC takes ten seconds more to wind down, so the end of its stubs is enough.
        stubs = list(self._stubs) if not self._launch.engine_ranks else []
        return lambda: bool(process.death or (stubs and not any(map(is_running, stubs))))

    async def _watch(self) -> NoReturn:
        """Raises once Triton has to be restarted."""
        silent = 0
        ticks = itertools.count()
        while True:
            if self._process and (death := self._process.death):
                raise death
            has_lost_one = not all(map(is_running, self._stubs))
            if has_lost_one or not next(ticks) % _TICKS_PER_LOOK:
                try:
                    dead, silent = await self._look(rescan=has_lost_one), 0
                except TritonError:
                    dead, silent = [], silent + (not has_lost_one)
                if silent >= _SILENT_LOOKS:
                    raise TritonError("Triton has stopped answering")
                for model in dead:
                    self._replace_stub(model)
            await asyncio.sleep(_TICK_SECONDS)

    async def _look(self, *, rescan: bool) -> list[ModelVersion]:
        """Returns the versions that have lost a stub. One that was replaced has as many again."""
        index = await self._triton.index()
        loaded = {ModelVersion(row.name, row.version) for row in index if row.state == "READY"}
        if loaded == self._loaded and not rescan:
            return []
        stubs = await asyncio.to_thread(find_stubs, self._launch.shm_prefix)
        alive, dead = Counter(stubs.values()), []
        for model in loaded & {model for pid, model in self._stubs.items() if pid not in stubs}:
            groups = (await self._triton.config(model)).instance_group
            if alive[model] < sum(group.count * max(1, len(group.gpus)) for group in groups):
                dead.append(model)
        self._loaded, self._stubs = loaded, stubs
        return dead

    def _replace_stub(self, model: ModelVersion) -> None:
        self.on_dead_stub(model)
        if not self._launch.controlled:
            raise TritonError(f"the stub of {model.name} has died, and Triton takes no orders")
        self._repair(model.name, "its stub has died")

    def _repair(self, name: str, reason: str) -> None:
        if name not in self._repairs:
            self._repairs[name] = asyncio.create_task(self._reload(name, reason))

    async def _reload(self, name: str, reason: str) -> None:
        missing = self._missing.get(name, [])
        while True:
            seconds = self._backoffs[name].after_failure()
            log.error("%s: %s; reloading it in %g s", name, reason, seconds)
            await asyncio.sleep(seconds)
            try:
                if versions := await loaded_versions(self._triton, name) | set(missing):
                    folder = self._repository / name
                    await set_versions(self._triton, folder, versions, restart=not missing)
                break
            except (TritonError, RepositoryError) as error:
                reason = str(error)
        self._backoffs[name].recovered()
        self._stubs |= await asyncio.to_thread(find_stubs, self._launch.shm_prefix)
        self._missing.pop(name, None)
        del self._repairs[name]

    async def _revive(self, reason: TritonError, backoff: Backoff) -> None:
        if not self._process:
            log.error("%s, and being embedded cannot be restarted", reason)
            self._launch.unrecoverable_marker.touch()
            await asyncio.Future()
            return
        plan: dict[str, list[int]] = defaultdict(list, self._missing)
        for name, version in sorted(self._loaded) if self._launch.controlled else ():
            plan[name].append(int(version))
        while True:
            seconds = backoff.after_failure()
            if backoff.failures > _HOPELESS_AFTER:
                self._launch.unrecoverable_marker.touch()
            log.error("%s; restarting it in %g s", reason, seconds)
            await asyncio.sleep(seconds)
            try:
                await self._process.restart()
                faults = await load_all(self._triton, dict(plan), self._repository)
                self._stubs = {}
                await self._look(rescan=True)  # Or it has died again, and that is why they failed.
                break
            except TritonError as error:
                reason = error
        self._missing = {name: plan[name] for name in faults}
        for name, fault in faults.items():
            self._repair(name, fault)
        backoff.recovered()
        self._launch.unrecoverable_marker.unlink(missing_ok=True)
