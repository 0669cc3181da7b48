"""Keeping the catalog in step with the models that a Triton has loaded."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from jinja2 import TemplateError

from llmserve.backends.base import Backend, CannotServe
from llmserve.backends.neighbours import Loaded, Parts, parts_of
from llmserve.backends.recognition import generates_text
from llmserve.repository.layout import family_of, newest_of_each_family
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


@dataclass
class _Known:
    basis: tuple[Loaded, Parts, bool] | None
    """What it was offered as: the model, its parts, and whether it is itself a part."""
    backend: Backend | None = None
    retry_at: float = 0

    @property
    def is_current(self) -> bool:
        return not self.backend.is_outdated if self.backend else time.monotonic() < self.retry_at


class Discovery:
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
        self._known: dict[str, _Known] = {}
        self._loaded: dict[ModelVersion, Loaded] = {}
        self._draining: list[Backend] = []
        self._lock = asyncio.Lock()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.try_refresh()

    async def try_refresh(self) -> None:
        """While Triton cannot be reached its models stay listed, and their requests get a 503."""
        try:
            await self.refresh()
        except TritonError as error:
            if not self._catalog.outage:
                log.warning("Cannot list Triton's models, and will keep trying: %s", error)
            self._catalog.outage = "Triton cannot be reached."
            self._loaded.clear()  # It may come back as another release, with other models.
            for known in self._known.values():
                known.basis = None

    async def refresh(self) -> None:
        async with self._lock:
            index = await self._triton.index()
            loaded = await self._read_configs(index)
            parts = {name: parts_of(model, loaded) for name, model in loaded.items()}
            inner = {core.model.name for each in parts.values() for core in each.cores}
            wanted = newest_of_each_family(n for n in loaded if generates_text(loaded[n].signature))
            failed = failures_in(index) | self.unloadable
            for family in self._known.keys() - map(family_of, wanted):
                self._forget(family)
            for name, reason in failed.items():
                if family_of(name) not in self._known and name not in loaded:
                    self._absent(name, self._names_of_unloaded(name), _SEE_THE_LOG, reason)
            for name in self.faults.keys() - failed.keys() - loaded.keys():
                del self.faults[name]
                self._catalog.remove(family_of(name))
            await asyncio.gather(*(self._keep(loaded[n], parts[n], n in inner) for n in wanted))
            self._close_drained()
            self._catalog.loading, self._catalog.outage = False, None

    def close(self) -> None:
        """Replies that are still running end in an error, not in silence."""
        for backend in (*self._draining, *(known.backend for known in self._known.values())):
            if backend:
                backend.close()

    async def _read_configs(self, index: list[ModelState]) -> Mapping[str, Loaded]:
        ready = [ModelVersion(row.name, row.version) for row in index if row.state == "READY"]
        newest = {model.name: model for model in sorted(ready, key=lambda m: int(m.version))}
        # A reload between two looks shows only in the config, so a text model's is read each time.
        kept = {m: was for m, was in self._loaded.items() if not generates_text(was.signature)}
        self._loaded = {}
        for model in newest.values():
            try:
                self._loaded[model] = kept.get(model) or Loaded(
                    model, await self._triton.config(model)
                )
            except TritonError:
                if await self._triton.is_ready(model):  # Or else it has just been unloaded.
                    raise
        return {model.name: loaded for model, loaded in self._loaded.items()}

    async def _keep(self, loaded: Loaded, parts: Parts, is_inner: bool) -> None:
        name, basis = loaded.model.name, (loaded, parts, is_inner)
        family = family_of(name)
        before = self._known.get(family)
        if before and before.basis == basis and before.is_current:
            return
        known = _Known(basis, retry_at=time.monotonic() + _RETRY_SECONDS)
        try:
            model = await offer(self._triton, loaded, parts, self._profiles, self._prompting)
            self._draining.append(model.backend)  # Until it has a place in the catalog.
            self._catalog.add(model, family, also=[name, family], hidden=is_inner)
        except (CannotServe, TritonError, OSError, ValueError, TemplateError) as error:
            told = str(error) if isinstance(error, CannotServe) else _SEE_THE_LOG
            profile = profile_of(loaded, parts, self._profiles)
            self._absent(name, [*profile.names, *profile.aliases], told, str(error))
        else:
            known.backend = self._draining.pop()
            self.faults.pop(name, None)
            context = model.card.context_length
            log.info("%s: ready, with a context of %d tokens", model.name, context)
        if before and before.backend:
            self._draining.append(before.backend)
        self._known[family] = known

    def _forget(self, family: str) -> None:
        log.info("%s: no longer loaded", family)
        self._catalog.remove(family)
        if backend := self._known.pop(family).backend:
            self._draining.append(backend)

    def _absent(self, name: str, names: list[str], told: str, reason: str) -> None:
        if self.faults.get(name) != reason and not self._catalog.loading:
            log.warning("Not serving %s: %s", name, reason)
        self.faults[name] = reason
        self._catalog.add_absent(family_of(name), [name, *names], told)

    def _names_of_unloaded(self, name: str) -> list[str]:
        profile = self._profiles.of_unloaded(name)
        return [*profile.names, *profile.aliases]

    def _close_drained(self) -> None:
        for backend in [backend for backend in self._draining if backend.is_idle]:
            self._draining.remove(backend)
            backend.close()
