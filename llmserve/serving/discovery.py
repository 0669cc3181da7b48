"""Keeping the catalog in step with the models that a Triton has loaded."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.neighbours import Loaded, Parts, arrange
from llmserve.backends.recognition import generates_text
from llmserve.repository.layout import family_of, newest_of_each_family
from llmserve.repository.profile import Profile
from llmserve.serving.catalog import Catalog
from llmserve.serving.loading import failures_in
from llmserve.serving.model import Prompting
from llmserve.serving.offering import offer, profile_of
from llmserve.serving.profiles import Profiles
from llmserve.triton.base import ModelState, ModelVersion, Triton
from llmserve.triton.errors import TritonError

log = logging.getLogger("llmserve")

_POLL_SECONDS = 1
_RETRY_SECONDS = 15
_SEE_THE_LOG = "it failed to load, and the server's log says why"


class _Basis(NamedTuple):
    loaded: Loaded
    parts: Parts
    is_inner: bool


@dataclass
class _Tracked:
    basis: _Basis
    attempt: asyncio.Task[None] | None = None
    backend: Backend | None = None
    retry_at: float | None = 0


class Discovery:
    """Models are tried side by side, so that one which is slow to answer holds up no other."""

    def __init__(
        self, triton: Triton, catalog: Catalog, profiles: Profiles, prompting: Prompting
    ) -> None:
        self.faults: dict[str, str] = {}
        """By model, for the operator."""
        self.unloadable: dict[str, str] = {}
        """Models that were never given to Triton, and why."""
        self._triton = triton
        self._catalog = catalog
        self._profiles = profiles
        self._prompting = prompting
        self._tracked: dict[str, _Tracked] = {}
        self._loaded: dict[ModelVersion, Loaded] = {}
        self._draining: list[Backend] = []
        self._lock = asyncio.Lock()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh(patience=0)

    async def refresh(self, patience: float | None = None) -> None:
        """While Triton cannot be reached its models stay listed, and their requests get a 503."""
        try:
            async with self._lock:
                index = await self._triton.index()
                self._reconcile(index, await self._read_configs(index))
        except Exception as error:
            if not self._catalog.outage:
                log.warning("Cannot list Triton's models, and will keep trying: %s", error)
            self._catalog.outage = "Triton cannot be reached."
            self._loaded.clear()
            for tracked in self._tracked.values():
                tracked.retry_at = 0  # It may come back as another release.
            return
        if attempts := [each.attempt for each in self._tracked.values() if each.attempt]:
            await asyncio.wait(attempts, timeout=patience)
        self._catalog.loading, self._catalog.outage = False, None

    def close(self) -> None:
        """Replies that are still running end in an error, not in silence."""
        for family in list(self._tracked):
            self._release(self._tracked.pop(family))
        for backend in self._draining:
            backend.close()

    async def _read_configs(self, index: list[ModelState]) -> Mapping[str, Loaded]:
        ready = [ModelVersion(row.name, row.version) for row in index if row.state == "READY"]
        newest = {model.name: model for model in sorted(ready, key=lambda m: int(m.version))}
        # A reload between two looks shows only in the config, so a text model's is read each time.
        kept = {m: was for m, was in self._loaded.items() if not generates_text(was.signature)}
        self._loaded = {}
        for model in newest.values():
            try:
                loaded = kept.get(model) or Loaded(model, await self._triton.config(model))
                self._loaded[model] = loaded
            except TritonError:
                if await self._triton.is_ready(model):  # Or else it has just been unloaded.
                    raise
        return {model.name: loaded for model, loaded in self._loaded.items()}

    def _reconcile(self, index: list[ModelState], loaded: Mapping[str, Loaded]) -> None:
        parts, inner = arrange(loaded)
        wanted = newest_of_each_family(n for n in loaded if generates_text(loaded[n].signature))
        for family in self._tracked.keys() - map(family_of, wanted):
            log.info("%s: no longer loaded", family)
            self._catalog.remove(family)
            self._release(self._tracked.pop(family))
        for name in wanted:
            is_inner = name in inner and not self._profiles.stated(name).names
            self._track(_Basis(loaded[name], parts[name], is_inner))

        failed = {
            n: why for n, why in (failures_in(index) | self.unloadable).items() if n not in loaded
        }
        for name in self.faults.keys() - failed.keys() - loaded.keys():
            del self.faults[name]
            if family_of(name) not in self._tracked:
                self._catalog.remove(family_of(name))
        for name, reason in failed.items():
            if self._note(name, reason) and family_of(name) not in self._tracked:
                self._absent(name, self._profiles.of_unloaded(name), _SEE_THE_LOG)

        for backend in [backend for backend in self._draining if backend.is_idle]:
            self._draining.remove(backend)
            backend.close()

    def _track(self, basis: _Basis) -> None:
        tracked = self._tracked.setdefault(family_of(basis.loaded.model.name), _Tracked(basis))
        if tracked.attempt and tracked.basis == basis:
            return
        is_stale = tracked.basis != basis or bool(tracked.backend and tracked.backend.is_outdated)
        now = asyncio.get_running_loop().time()
        if is_stale or (tracked.retry_at is not None and tracked.retry_at <= now):
            if tracked.attempt:
                tracked.attempt.cancel()
            tracked.basis = basis
            tracked.attempt = asyncio.create_task(self._try(tracked, keep_on_failure=not is_stale))

    async def _try(self, tracked: _Tracked, *, keep_on_failure: bool) -> None:
        loaded, parts, is_inner = tracked.basis
        name, family = loaded.model.name, family_of(loaded.model.name)
        try:
            model = await offer(self._triton, loaded, parts, self._profiles, self._prompting)
            self._draining.append(model.backend)  # Until it has a place in the catalog.
            self._catalog.add(model, family, also=[name, family], hidden=is_inner)
        except Exception as error:  # A model's config and files can be wrong in any way.
            tracked.retry_at = asyncio.get_running_loop().time() + _RETRY_SECONDS
            if not (keep_on_failure and tracked.backend):
                self._swap(tracked, None)
                self._note(name, str(error) or repr(error))
                told = str(error) if isinstance(error, CannotServe) else _SEE_THE_LOG
                self._absent(name, profile_of(loaded, parts, self._profiles), told)
        else:
            self._swap(tracked, self._draining.pop())
            self.faults.pop(name, None)
            tracked.retry_at = None
            context = model.card.context_length
            log.info("%s: ready, with a context of %d tokens", model.name, context)
        tracked.attempt = None

    def _swap(self, tracked: _Tracked, backend: Backend | None) -> None:
        if tracked.backend:
            self._draining.append(tracked.backend)
        tracked.backend = backend

    def _release(self, tracked: _Tracked) -> None:
        if tracked.attempt:
            tracked.attempt.cancel()
        self._swap(tracked, None)

    def _note(self, name: str, reason: str) -> bool:
        """Whether it is news."""
        is_news = self.faults.get(name) != reason
        if is_news and not self._catalog.loading:
            log.warning("Not serving %s: %s", name, reason)
        self.faults[name] = reason
        return is_news

    def _absent(self, name: str, profile: Profile, told: str) -> None:
        self._catalog.add_absent(family_of(name), [name, *profile.names, *profile.aliases], told)
