"""Following the models that one replica has loaded."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.neighbours import LoadedModel, PipelineParts, arrange
from llmserve.backends.recognition import generates_text, hides_text_model
from llmserve.backends.tensors import TensorBackend
from llmserve.control.loader import ModelLoader, Offer
from llmserve.control.replica import Replica
from llmserve.triton.base import ModelState, ModelVersion
from llmserve.triton.errors import TritonError
from llmserve.worker.wire import ENGINE_STOPPED

log = logging.getLogger("llmserve")

_RETRY_SECONDS = 15
_LOOKS_PER_FULL_READ = 10


class Basis(NamedTuple):
    loaded: LoadedModel
    parts: PipelineParts
    is_inner: bool


@dataclass
class Tracked:
    """A version that is loaded and takes text. Until it has been tried, it has neither result."""

    basis: Basis
    offer: Offer | None = None
    fault: Exception | None = None
    attempt: asyncio.Task[None] | None = None
    retry_at: float | None = 0

    @property
    def told(self) -> str | None:
        """What clients may know of its fault."""
        return str(self.fault) if isinstance(self.fault, CannotServe) else None


class ReplicaWatcher:
    """Models are tried side by side, so that one which is slow to answer holds up no other."""

    def __init__(
        self, replica: Replica, loader: ModelLoader, on_change: Callable[[], Awaitable[None]]
    ) -> None:
        self.replica = replica
        self.index: list[ModelState] = []
        self.tracked: dict[ModelVersion, Tracked] = {}
        self.hosted: dict[ModelVersion, TensorBackend] = {}
        self.is_reachable: bool | None = None
        self._loader = loader
        self._on_change = on_change
        self._loaded: dict[ModelVersion, LoadedModel] = {}
        self._draining: list[Backend] = []
        self._looks = itertools.count()
        self._lock = asyncio.Lock()

    @property
    def is_idle(self) -> bool:
        is_called = any(each.load for each in self.hosted.values())
        return not is_called and all(backend.is_idle for backend in self._backends())

    async def refresh(self, wait_seconds: float | None = None) -> None:
        """While Triton cannot be reached its models stay, and their requests get a 503."""
        try:
            async with self._lock:
                index = await self.replica.triton.index()
                await self._read_configs(index)
                self.index = index
                self._reconcile()
        except Exception as error:
            if self.is_reachable is not False:
                name = self.replica.name
                log.warning("Cannot list the models of %s, and will keep trying: %s", name, error)
            self.is_reachable = False
            self._loaded.clear()
            for tracked in self.tracked.values():
                tracked.retry_at = 0  # It may come back as another release.
                if tracked.offer:
                    tracked.offer.model.backend.eject(tracked.offer.backend)
            return
        if attempts := [each.attempt for each in self.tracked.values() if each.attempt]:
            await asyncio.wait(attempts, timeout=wait_seconds)
        self.is_reachable = True

    def fail(self, model: ModelVersion) -> None:
        """Its stub has died, and Triton will never end the requests that it had."""
        if (tracked := self.tracked.get(model)) and tracked.offer:
            tracked.offer.backend.fail_all(ENGINE_STOPPED)
        if hosted := self.hosted.get(model):
            hosted.fail_all()

    def withdraw(self) -> None:
        """Replies that are running carry on."""
        while self.tracked:
            self._release(self.tracked.popitem()[1])

    def close(self) -> None:
        """Replies that are running end in an error, not in silence."""
        self.withdraw()
        for backend in self._draining:
            backend.close()
        for hosted in self.hosted.values():
            hosted.fail_all()

    def _backends(self) -> Iterator[Backend]:
        yield from self._draining
        yield from (each.offer.backend for each in self.tracked.values() if each.offer)

    async def _read_configs(self, index: list[ModelState]) -> None:
        triton = self.replica.triton
        ready = [ModelVersion(row.name, row.version) for row in index if row.state == "READY"]
        # A reload between two looks shows only in the config, so a text model's is read each time.
        # There can be hundreds of the others.
        kept = {m: was for m, was in self._loaded.items() if not generates_text(was.signature)}
        kept = kept if next(self._looks) % _LOOKS_PER_FULL_READ else {}
        self._loaded = {}
        for model in sorted(ready, key=lambda model: int(model.version)):
            try:
                loaded = kept.get(model) or LoadedModel(model, await triton.config(model))
                loaded.config.ClearField("version_policy")  # It changes as others come and go.
                self._loaded[model] = loaded
            except TritonError:
                if await triton.is_ready(model):  # Or else it has just been unloaded.
                    raise

    def _reconcile(self) -> None:
        newest: Mapping[str, LoadedModel] = {
            model.name: each for model, each in self._loaded.items()
        }
        parts, inner = arrange(newest)
        wanted = {m: each for m, each in self._loaded.items() if generates_text(each.signature)}
        self.hosted = {model: self._host(each) for model, each in self._loaded.items()}
        for model, hosted in self.hosted.items():
            hosted.is_text = model in wanted or hides_text_model(model.name, newest)
        for model in self.tracked.keys() - wanted.keys():
            log.info("%s, version %s: no longer loaded", *model)
            self._release(self.tracked.pop(model))
        for (name, _), loaded in wanted.items():
            is_inner = name in inner and not self._loader.profiles.stated(name).names
            self._track(Basis(loaded, parts[name], is_inner))
        for backend in [backend for backend in self._draining if backend.is_idle]:
            self._draining.remove(backend)
            backend.close()

    def _host(self, loaded: LoadedModel) -> TensorBackend:
        if (hosted := self.hosted.get(loaded.model)) and hosted.loaded == loaded:
            return hosted
        return TensorBackend(self.replica, loaded, self._loader.policy.stall_seconds)

    def _track(self, basis: Basis) -> None:
        tracked = self.tracked.setdefault(basis.loaded.model, Tracked(basis))
        if tracked.attempt and tracked.basis == basis:
            return
        is_outdated = bool(tracked.offer and tracked.offer.backend.is_outdated)
        is_stale = tracked.basis != basis or is_outdated
        now = asyncio.get_running_loop().time()
        if is_stale or (tracked.retry_at is not None and tracked.retry_at <= now):
            if tracked.attempt:
                tracked.attempt.cancel()
            tracked.basis = basis
            tracked.attempt = asyncio.create_task(self._try(tracked, keep_on_failure=not is_stale))

    async def _try(self, tracked: Tracked, *, keep_on_failure: bool) -> None:
        loaded, parts, _ = tracked.basis
        try:
            offer = await self._loader.offer(self.replica, loaded, parts)
        except Exception as error:  # A model's config and files can be wrong in any way.
            # Triton's own errors pass sooner, as when an engine is being restarted.
            seconds = 1 if isinstance(error, TritonError) else _RETRY_SECONDS
            tracked.retry_at = asyncio.get_running_loop().time() + seconds
            if not (keep_on_failure and tracked.offer):
                self._swap(tracked, None)
                tracked.fault = error
        else:
            self._swap(tracked, offer)
            tracked.fault = tracked.retry_at = None
            model = offer.model
            ready = "%s, version %d: ready, with a context of %d tokens"
            log.info(ready, model.name, model.version, model.card.context_length)
        await self._on_change()
        tracked.attempt = None

    def _swap(self, tracked: Tracked, offer: Offer | None) -> None:
        if tracked.offer:
            tracked.offer.withdraw()
            self._draining.append(tracked.offer.backend)
        tracked.offer = offer

    def _release(self, tracked: Tracked) -> None:
        if tracked.attempt:
            tracked.attempt.cancel()
        self._swap(tracked, None)
