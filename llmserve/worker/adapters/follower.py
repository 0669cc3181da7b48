"""Keeps an engine's adapters in line with the repository's list (see `protocol/adapters.py`)."""

import asyncio
import shutil
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from llmserve.logs import log
from llmserve.protocol.adapters import (
    RUNTIME_ADAPTERS,
    Adapter,
    AdapterList,
    AdapterReport,
    adapter_file,
    read_adapters,
)
from llmserve.protocol.delta import Cancel, Delta, Emit, failed
from llmserve.protocol.tasks import Task
from llmserve.worker.adapters.files import copy_adapter
from llmserve.worker.adapters.reports import SharedReports
from llmserve.worker.engines.base import AdapterStore, Engine, in_background
from llmserve.worker.spec import LoadError

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 15
_STARTUP_SECONDS = 30
# An engine may still run a task for a moment after the task has been cancelled.
_LINGER_SECONDS = 1


@dataclass
class _Weights:
    copy: Path | None = None
    """An adapter that the engine loaded from `multi_lora.json` has no copy."""
    digest: str = ""
    tasks: set[Emit] = field(default_factory=set)
    needed_at: float = field(default_factory=time.monotonic)


class AdapterFollower:
    """Wraps an engine, which knows adapters by id. A task keeps the weights that it began with."""

    def __init__(
        self, engine: Engine, store: AdapterStore, version_folder: Path, scratch: Path
    ) -> None:
        """`scratch` is a folder for this engine alone, beside those of the other instances."""
        self.card = replace(engine.card, extensions=engine.card.extensions | {RUNTIME_ADAPTERS})
        self._engine, self._store = engine, store
        self._version_folder, self._scratch = version_folder, scratch
        self._file = adapter_file(version_folder.parent, version_folder.name)
        self._shared = SharedReports(scratch.with_suffix(".report"), version_folder)
        self._packaged = {name: Adapter(name, name) for name in engine.card.adapters}
        # Until the list has been read, any packaged adapter may have been replaced or unloaded.
        self._listed = AdapterList(dict.fromkeys(self._packaged))
        self._loaded = {name: _Weights() for name in self._packaged}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, tuple[str, float]] = {}
        """This maps each id that has failed to the reason, and the time of its next try."""
        self._following: asyncio.Task[None] | None = None

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    async def follow(self) -> None:
        """Starts to follow the list, and returns once the adapters that it has now are loaded."""
        shutil.rmtree(self._scratch, ignore_errors=True)  # An engine that crashed has left it.
        error = await self._try_to_reconcile(None)
        if self._loading:
            await asyncio.wait(self._loading.values(), timeout=_STARTUP_SECONDS)
        self._following = in_background(self._keep_following(error))

    def reports(self) -> list[AdapterReport]:
        """Returns a report for each running instance of this version."""
        return [self._report(), *self._shared.of_others()]

    def start(self, task: Task, emit: Emit) -> Cancel:
        if not task.adapter:
            return self._engine.start(task, emit)
        adapter = self._adapter_called(task.adapter)
        if not (adapter and (weights := self._loaded.get(adapter.id))):
            message = f"The adapter {task.adapter!r} is not loaded."
            failure = failed("unavailable" if adapter else "invalid", message, "model")
            return asyncio.get_running_loop().call_soon(emit, failure).cancel

        def on_delta(delta: Delta) -> None:
            if delta.is_last:
                weights.tasks.discard(on_delta)
            emit(delta)

        def cancel() -> None:
            weights.tasks.discard(on_delta)
            weights.needed_at = time.monotonic()
            stop()

        weights.tasks.add(on_delta)
        stop = self._engine.start(replace(task, adapter=adapter.id), on_delta)
        return cancel

    def close(self) -> None:
        for work in filter(None, [self._following, *self._loading.values()]):
            work.cancel()
        self._shared.close()
        self._engine.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _adapter_called(self, name: str) -> Adapter | None:
        return self._listed.adapters.get(name, self._packaged.get(name))

    def _named(self) -> dict[str, Adapter]:
        named = self._packaged | self._listed.adapters
        return {name: adapter for name, adapter in named.items() if adapter}

    def _report(self) -> AdapterReport:
        return AdapterReport(
            {name: each.id for name, each in self._named().items() if each.id in self._loaded},
            list(self._loading),
            {id_: weights.digest for id_, weights in self._loaded.items()},
            {id_: reason for id_, (reason, _) in self._errors.items()},
        )

    async def _keep_following(self, error: str | None) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            error = await self._try_to_reconcile(error)

    async def _try_to_reconcile(self, last_error: str | None) -> str | None:
        """Returns the error, if there is one. The list that was last read then still holds."""
        try:
            self._listed = await asyncio.to_thread(read_adapters, self._file)
            await self._reconcile()
            if self._following:  # While this engine starts, the others serve without it.
                self._shared.write(self._report())
        except Exception as error:
            if str(error) != last_error:
                log.error("%s: cannot update its adapters: %s", self.card.names[0], error)
            return str(error)
        return None

    async def _reconcile(self) -> None:
        pending = [adapter for adapter, until in self._listed.pending if time.time() < until]
        wanted = {adapter.id: adapter for adapter in (*pending, *self._named().values())}
        now = time.monotonic()
        self._errors = {id_: error for id_, error in self._errors.items() if id_ in wanted}
        for id_, weights in list(self._loaded.items()):
            if id_ in wanted or weights.tasks:
                weights.needed_at = now
            elif weights.copy and now - weights.needed_at > _LINGER_SECONDS:
                del self._loaded[id_]
                await self._store.remove(id_)
                await asyncio.to_thread(shutil.rmtree, weights.copy, ignore_errors=True)
        for id_ in wanted.keys() - self._loaded.keys() - self._loading.keys():
            if id_ not in self._errors or self._errors[id_][1] <= now:
                self._loading[id_] = in_background(self._load(wanted[id_]))

    async def _load(self, adapter: Adapter) -> None:
        copy = self._scratch / uuid.uuid4().hex
        try:
            digest = await asyncio.to_thread(copy_adapter, adapter.path, self._version_folder, copy)
            if adapter.digest not in (None, digest):
                raise LoadError(f"'{adapter.path}' has changed since it was loaded: load it again")
            await self._store.add(adapter.id, copy)
        except Exception as error:  # An adapter's files can be wrong in any way.
            reason = " ".join(str(error).replace(str(copy), adapter.path).split()) or repr(error)
            if adapter.id not in self._errors:
                log.error("%s: cannot load %s: %s", self.card.names[0], adapter.id, reason)
            self._errors[adapter.id] = reason, time.monotonic() + _RETRY_SECONDS
            shutil.rmtree(copy, ignore_errors=True)
        else:
            self._errors.pop(adapter.id, None)
            self._loaded[adapter.id] = _Weights(copy, digest)
        finally:
            del self._loading[adapter.id]
