"""Restarts the Triton that llmserve started, and its stubs. Relays restart their own engines."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from llmserve.backoff import Backoff
from llmserve.control.loading import load_all, loaded_versions, set_versions
from llmserve.errors import RepositoryError
from llmserve.logs import log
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
        self, triton: Triton, process: TritonProcess | None, launch: Launch, repository: Path
    ) -> None:
        """`process` is None if Triton is embedded in this process."""
        self.on_dead_stub: Callable[[ModelVersion], None] = lambda _: None
        self._triton = triton
        self._process = process
        self._launch = launch
        self._repository = repository
        self._loaded: set[ModelVersion] = set()
        self._missing: dict[str, list[int]] = {}
        """These versions were loaded before a restart, and are not back yet."""
        self._stubs: dict[int, ModelVersion] = {}
        self._repairs: dict[str, asyncio.Task[None]] = {}
        self._backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            try:
                await self._watch()
            except TritonError as error:
                exit_error = error
            finally:
                while self._repairs:
                    self._repairs.popitem()[1].cancel()
            await self._restart(exit_error, backoff)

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
            has_lost_one = not all(map(is_running, self._stubs))
            if has_lost_one or not next(ticks) % _TICKS_PER_POLL:
                try:
                    dead, failed_polls = await self._find_dead_stubs(rescan=has_lost_one), 0
                except TritonError:
                    dead, failed_polls = [], failed_polls + (not has_lost_one)
                if failed_polls >= _MAX_FAILED_POLLS:
                    raise TritonError("Triton has stopped answering")
                for model in dead:
                    self._replace_stub(model)
            await asyncio.sleep(_TICK_SECONDS)

    async def _find_dead_stubs(self, *, rescan: bool) -> list[ModelVersion]:
        """Returns the versions that have fewer stubs than their configs ask for."""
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
        if not self._launch.explicit_control:
            raise TritonError(f"the stub of {model.name} has died, and Triton cannot reload it")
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

    async def _restart(self, reason: TritonError, backoff: Backoff) -> None:
        if not self._process:
            log.error("%s, and being embedded cannot be restarted", reason)
            self._launch.unrecoverable_marker.touch()
            await asyncio.Future()
            return
        plan: dict[str, list[int]] = defaultdict(list, self._missing)
        for name, version in sorted(self._loaded) if self._launch.explicit_control else ():
            plan[name].append(int(version))
        while True:
            seconds = backoff.after_failure()
            if backoff.failures > _UNRECOVERABLE_AFTER:
                self._launch.unrecoverable_marker.touch()
            log.error("%s; restarting it in %g s", reason, seconds)
            await asyncio.sleep(seconds)
            try:
                await self._process.restart()
                errors = await load_all(self._triton, dict(plan), self._repository)
                self._stubs = {}
                # This raises if the loads failed because Triton has died again.
                await self._find_dead_stubs(rescan=True)
                break
            except TritonError as error:
                reason = error
        self._missing = {name: plan[name] for name in errors}
        for name, failure in errors.items():
            self._repair(name, failure)
        backoff.recovered()
        self._launch.unrecoverable_marker.unlink(missing_ok=True)
