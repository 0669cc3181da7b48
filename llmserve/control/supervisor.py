"""Restarts the Triton that llmserve started, and its stubs. Relays restart their own engines."""

import asyncio
import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NoReturn

from llmserve.backoff import Backoff
from llmserve.control.loading import loaded_versions, set_versions
from llmserve.control.loads import Loads
from llmserve.control.watchdog import Watchdog
from llmserve.errors import RepositoryError
from llmserve.logs import log
from llmserve.repository.layout import family_of
from llmserve.repository.rollout import LoadPlan
from llmserve.triton.base import ModelVersion, Triton
from llmserve.triton.errors import TritonError
from llmserve.triton.launch import Launch
from llmserve.triton.process import TritonProcess
from llmserve.triton.stubs import find_stubs, is_running

_TICK_SECONDS = 0.25
_TICKS_PER_POLL = 4
_MAX_FAILED_POLLS = 3
_UNRECOVERABLE_AFTER = 3


class Supervisor:
    def __init__(
        self, triton: Triton, process: TritonProcess | None, launch: Launch, loads: Loads
    ) -> None:
        """`process` is None if Triton is embedded in this process."""
        self.on_dead_stub: Callable[[ModelVersion], None] = lambda _: None
        self._triton = triton
        self._process = process
        self._launch = launch
        self._loads = loads
        self._watchdog = Watchdog(launch, loads.flags)
        self._loaded: set[ModelVersion] = set()
        self._loading: set[ModelVersion] = set()
        self._missing: set[ModelVersion] = set()
        """These versions have been loaded, but no poll has seen them since Triton last started."""
        self._broken: set[str] = set()
        """These models have lost a stub, and have yet to be reloaded."""
        self._reloading: set[ModelVersion] = set()
        """Triton lists these as ready, although it is loading their replacements."""
        self._stubs: dict[int, ModelVersion] = {}
        self._repairs: dict[str, asyncio.Task[None]] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def run(self) -> None:
        backoff, restoring = Backoff(), None
        while True:
            try:
                await self._watch()
            except TritonError as error:
                exit_error = error
            finally:
                for task in filter(None, (restoring, *self._repairs.values())):
                    task.cancel()
                self._repairs.clear()
            await self._restart(exit_error, backoff)
            restoring = asyncio.create_task(self._restore(backoff))

    async def load(self, plan: LoadPlan) -> dict[str, str]:
        """Loads a plan as `Loads.load_all` does, and restores it after even an immediate crash."""
        errors = await self._loads.load_all(self._triton, plan)
        with contextlib.suppress(TritonError):  # Triton has died, which fails the start.
            rows = (row for row in await self._triton.index() if row.name in plan)
            self._missing |= {ModelVersion(r.name, r.version) for r in rows if r.state == "READY"}
        return errors

    def drain(self) -> Callable[[], bool]:
        """Tells Triton to finish its requests, and returns a function that says if it has."""
        process = self._process
        assert process
        process.drain()
        # Triton's gRPC takes ten seconds more to wind down, so the end of its stubs is enough.
        stubs = list(self._stubs) if not self._launch.engine_ranks else []
        return lambda: bool(process.exit_error or (stubs and not any(map(is_running, stubs))))

    async def _watch(self) -> NoReturn:
        """Raises `TritonError` once Triton has to be restarted."""
        failed_polls = 0
        ticks = itertools.count()
        while True:
            if self._process and (exit_error := self._process.exit_error):
                raise exit_error
            if is_due := not next(ticks) % _TICKS_PER_POLL:
                self._watchdog.kill_frozen(self._stubs)
            has_lost_one = not all(map(is_running, self._stubs))
            if has_lost_one or is_due:
                try:
                    dead, failed_polls = await self._find_dead_stubs(rescan=has_lost_one), 0
                except TritonError:
                    dead, failed_polls = [], failed_polls + (not has_lost_one)
                if failed_polls >= _MAX_FAILED_POLLS:
                    raise TritonError("Triton has stopped answering")
                for model in dead:
                    self._replace_stub(model)
                await self._end_loads()
            await asyncio.sleep(_TICK_SECONDS)

    async def _find_dead_stubs(self, *, rescan: bool) -> list[ModelVersion]:
        """Returns the versions that have fewer stubs than their configs ask for."""
        index = await self._triton.index()
        loaded = {ModelVersion(row.name, row.version) for row in index if row.state == "READY"}
        self._loading = {ModelVersion(r.name, r.version) for r in index if r.state == "LOADING"}
        self._missing -= loaded
        if loaded == self._loaded and not (rescan or self._loading):
            return []
        stubs = await asyncio.to_thread(find_stubs, self._launch.shm_prefix)
        # A load may start other stubs for versions that are ready. They serve once it has ended.
        names = {model.name for model in self._loading}
        waiting = {model for model in loaded & self._loaded if model.name in names}
        stubs = {pid: m for pid, m in stubs.items() if pid in self._stubs or m not in waiting}
        alive, dead = Counter(stubs.values()), []
        for model in loaded & {model for pid, model in self._stubs.items() if pid not in stubs}:
            groups = (await self._triton.config(model)).instance_group
            if alive[model] < sum(group.count * max(1, len(group.gpus)) for group in groups):
                dead.append(model)
        self._loaded, self._stubs = loaded, stubs
        return dead

    async def _end_loads(self) -> None:
        for model in list(self._missing):
            flags = self._loads.flags
            if await flags.is_raised("unload", family_of(model.name), int(model.version)):
                self._missing.discard(model)
        # Triton runs one load of a model at a time, and a version that has traffic comes first.
        in_the_way = [model for model in self._loading if model.name in self._broken]
        await self._watchdog.end_loads(self._loading | self._reloading, in_the_way)

    def _replace_stub(self, model: ModelVersion) -> None:
        self.on_dead_stub(model)
        if not self._launch.explicit_control:
            raise TritonError(f"the stub of {model.name} has died, and Triton cannot reload it")
        self._broken.add(model.name)
        self._repair(model.name, "its stub has died")

    def _repair(self, name: str, reason: str) -> None:
        if name not in self._repairs:
            self._repairs[name] = asyncio.create_task(self._keep_reloading(name, reason))

    async def _keep_reloading(self, name: str, reason: str) -> None:
        while name in self._broken or self._missing_of(name):
            seconds = self._backoffs[name].after_failure()
            log.error("%s: %s; reloading it in %g s", name, reason, seconds)
            await asyncio.sleep(seconds)
            try:
                if name in self._broken:
                    await self._reload(name)
                if versions := self._missing_of(name):
                    await self._loads.load(self._triton, name, versions)
                    self._missing -= {ModelVersion(name, str(version)) for version in versions}
            except (TritonError, RepositoryError) as error:
                reason = str(error)
        self._backoffs[name].recovered()
        del self._repairs[name]

    async def _reload(self, name: str) -> None:
        assert self._loads.repository
        if versions := await loaded_versions(self._triton, name):
            models = {ModelVersion(name, str(version)) for version in versions}
            self._reloading |= models
            try:
                folder = self._loads.repository / name
                await set_versions(self._triton, folder, versions, restart=True)
            finally:
                self._reloading -= models
            log.info("%s: reloaded", name)
        self._broken.discard(name)
        self._stubs |= await asyncio.to_thread(find_stubs, self._launch.shm_prefix)

    def _missing_of(self, name: str) -> list[int]:
        return sorted(int(model.version) for model in self._missing if model.name == name)

    async def _restart(self, reason: TritonError, backoff: Backoff) -> None:
        if not self._process:
            log.error("%s, and being embedded cannot be restarted", reason)
            self._launch.unrecoverable_marker.touch()
            await asyncio.Future()
            return
        if self._launch.explicit_control:
            self._missing |= self._loaded
        self._loaded, self._loading, self._broken, self._stubs = set(), set(), set(), {}
        while True:
            seconds = backoff.after_failure()
            if backoff.failures > _UNRECOVERABLE_AFTER:
                self._launch.unrecoverable_marker.touch()
            log.error("%s; restarting it in %g s", reason, seconds)
            await asyncio.sleep(seconds)
            try:
                await self._process.restart()
                return
            except TritonError as error:
                reason = error

    async def _restore(self, backoff: Backoff) -> None:
        """Loads what Triton had before its restart. Meanwhile, the stubs are watched as ever."""
        names = sorted({model.name for model in self._missing})
        errors = await self._loads.load_all(self._triton, {n: self._missing_of(n) for n in names})
        for name, failure in errors.items():
            self._repair(name, failure)
        with contextlib.suppress(TritonError):  # The loads failed because Triton has died again.
            await self._triton.index()
            backoff.recovered()
            self._launch.unrecoverable_marker.unlink(missing_ok=True)
