"""Watches the models that one replica has loaded, and keeps them in their pools."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmserve.backends.base import Backend, BaseBackend
from llmserve.backends.loaded import LoadedModel, PipelineParts
from llmserve.backends.parts import find_parts
from llmserve.backends.recognition import generates_text, hides_text_model
from llmserve.backends.steps import StepBackend
from llmserve.backends.tensors import TensorBackend
from llmserve.control.loader import ModelLoader, PoolMembership, Replica
from llmserve.logs import log
from llmserve.protocol.adapters import RUNTIME_ADAPTERS, AdapterReport
from llmserve.protocol.errors import ENGINE_STOPPED
from llmserve.repository.layout import family_of
from llmserve.routing.table import ReplicaState, VersionState
from llmserve.routing.tensor_model import TensorModel
from llmserve.routing.text_model import TextModel
from llmserve.triton.base import ModelState, ModelVersion
from llmserve.triton.errors import TritonError, TritonRefused

_RETRY_SECONDS = 15
_POLLS_PER_FULL_READ = 10


class _TextConfig(NamedTuple):
    """A text model is probed again whenever any of this changes."""

    loaded: LoadedModel
    parts: PipelineParts
    is_step: bool


@dataclass
class _Version:
    tensor: PoolMembership[TensorModel, TensorBackend]
    text_config: _TextConfig | None = None
    text: PoolMembership[TextModel, Backend] | None = None
    error: Exception | None = None
    probe: asyncio.Task[None] | None = None
    retry_at: float | None = 0
    adapter_poll: asyncio.Task[Any] | None = None

    @property
    def memberships(self) -> list[PoolMembership[Any, Any]]:
        return [self.tensor, self.text] if self.text else [self.tensor]

    @property
    def state(self) -> VersionState:
        if not self.text_config:
            return VersionState(self.tensor.model)
        model = self.text.model if self.text else None
        return VersionState(self.tensor.model, True, model, self.error, self.text_config.is_step)


class ReplicaWatcher:
    """Models are probed side by side, so that one which is slow to answer holds up no other."""

    def __init__(
        self, replica: Replica, loader: ModelLoader, on_change: Callable[[], Awaitable[None]]
    ) -> None:
        self.replica = replica
        self.index: list[ModelState] = []
        self.is_reachable: bool | None = None
        self._is_refused = False
        self._loader = loader
        self._on_change = on_change
        self._configs: dict[ModelVersion, LoadedModel] = {}
        self._versions: dict[ModelVersion, _Version] = {}
        self._draining: list[BaseBackend] = []
        self._polls = itertools.count()
        self._lock = asyncio.Lock()

    @property
    def state(self) -> ReplicaState:
        versions = {model: version.state for model, version in self._versions.items()}
        return ReplicaState(self.replica.name, self.index, versions)

    @property
    def is_idle(self) -> bool:
        serving = (m.backend for version in self._versions.values() for m in version.memberships)
        return all(backend.is_idle for backend in (*self._draining, *serving))

    def membership_of(self, model: ModelVersion) -> PoolMembership[Any, Any] | None:
        """Returns this replica's place in a version's pool, if the version is being served."""
        if version := self._versions.get(model):
            return version.text if version.text_config else version.tensor
        return None

    def versions_of(self, family: str, *states: str) -> set[int]:
        """Returns the family's versions that were in any of these states at the last poll."""
        rows = (row for row in self.index if row.state in states)
        return {int(row.version) for row in rows if family_of(row.name) == family}

    async def refresh(self, wait_seconds: float | None = None, family: str | None = None) -> None:
        """Reads Triton's index, and waits up to `wait_seconds` for new models to be probed.

        Given a `family`, it waits for no other.
        """
        try:
            async with self._lock:
                index = await self.replica.triton.index()
                await self._read_configs(index)
                self.index = index
                self._reconcile()
        except Exception as error:
            self._mark_unreachable(error)
            return
        awaited = (v for m, v in self._versions.items() if family in (None, family_of(m.name)))
        if probes := [version.probe for version in awaited if version.probe]:
            await asyncio.wait(probes, timeout=wait_seconds)
        self.is_reachable = True

    async def read_adapters(self, model: ModelVersion) -> list[AdapterReport]:
        """Returns the reports of a version's instances, and notes the adapters that all serve."""
        text = version.text if (version := self._versions.get(model)) else None
        if not (text and RUNTIME_ADAPTERS in text.backend.card.extensions):
            return []
        if reports := await StepBackend.adapter_reports(self.replica.triton, model):
            served = set.intersection(*(set(report.serving) for report in reports))
            adapters = tuple(name for name in reports[0].serving if name in served)
            if adapters != text.member.adapters:
                text.member.adapters = adapters
                await self._on_change()
        return reports

    def fail(self, model: ModelVersion) -> None:
        """Fails a version's requests after its stub has died, as Triton will never end them."""
        for membership in self._versions[model].memberships if model in self._versions else ():
            membership.backend.fail_all(ENGINE_STOPPED)

    def drain(self) -> None:
        """Takes the replica out of every pool. Replies that are running carry on."""
        for model in list(self._versions):
            self._release(model)

    def close(self) -> None:
        """Ends the replies that are running with an error, so that none ends in silence."""
        self.drain()
        for backend in self._draining:
            backend.close()

    def _mark_unreachable(self, error: Exception) -> None:
        """Keeps the replica's models, so that their requests get a 503 and not a 404."""
        # A replica that was still starting at first may turn out to refuse this frontend's key.
        was_refused, self._is_refused = self._is_refused, isinstance(error, TritonRefused)
        if self.is_reachable is not False or (self._is_refused and not was_refused):
            name = self.replica.name
            log.warning("Cannot list the models of %s, and will keep trying: %s", name, error)
        self.is_reachable = False
        self._configs.clear()
        for version in self._versions.values():
            version.retry_at = 0  # The replica may come back as another release.
            for membership in version.memberships:
                membership.model.pool.eject(membership.member)

    async def _read_configs(self, index: list[ModelState]) -> None:
        triton = self.replica.triton
        ready = [ModelVersion(row.name, row.version) for row in index if row.state == "READY"]
        # A reload between two polls shows only in the config, so a text model's is read each time.
        # Tensor models can number hundreds, so theirs are read less often.
        kept = {m: was for m, was in self._configs.items() if not generates_text(was.signature)}
        kept = kept if next(self._polls) % _POLLS_PER_FULL_READ else {}
        self._configs = {}
        for model in sorted(ready, key=lambda model: int(model.version)):
            try:
                loaded = kept.get(model) or LoadedModel(model, await triton.config(model))
                loaded.config.ClearField("version_policy")  # It changes as others come and go.
                self._configs[model] = loaded
            except TritonError:
                if await triton.is_ready(model):  # Otherwise it has just been unloaded.
                    raise

    def _reconcile(self) -> None:
        newest = {model.name: loaded for model, loaded in self._configs.items()}
        parts, steps = find_parts(newest)
        for model in self._versions.keys() - self._configs.keys():
            log.info("%s, version %s: no longer loaded", *model)
            self._release(model)
        for model, loaded in self._configs.items():
            version, takes_text = self._track(loaded), generates_text(loaded.signature)
            version.tensor.backend.has_text = takes_text or hides_text_model(model.name, newest)
            if takes_text:
                has_names = self._loader.profiles.configured(model.name).names
                is_step = model.name in steps and not has_names
                self._probe_if_due(version, _TextConfig(loaded, parts[model.name], is_step))
                if not version.adapter_poll or version.adapter_poll.done():
                    version.adapter_poll = asyncio.create_task(self.read_adapters(model))
            else:
                self._stop_serving_text(version)
        for backend in [backend for backend in self._draining if backend.is_idle]:
            self._draining.remove(backend)
            backend.close()

    def _track(self, loaded: LoadedModel) -> _Version:
        version = self._versions.get(loaded.model)
        if not version:
            version = _Version(self._loader.join_as_tensor_model(self.replica, loaded))
        elif version.tensor.backend.loaded != loaded:
            self._retire(version.tensor)
            version.tensor = self._loader.join_as_tensor_model(self.replica, loaded)
        return self._versions.setdefault(loaded.model, version)

    def _probe_if_due(self, version: _Version, config: _TextConfig) -> None:
        if version.probe and version.text_config == config:
            return
        is_outdated = bool(version.text and version.text.backend.is_outdated)
        is_stale = version.text_config != config or is_outdated
        now = asyncio.get_running_loop().time()
        if is_stale or (version.retry_at is not None and version.retry_at <= now):
            if version.probe:
                version.probe.cancel()
            version.text_config = config
            version.probe = asyncio.create_task(self._probe(version, config, is_stale=is_stale))

    async def _probe(self, version: _Version, config: _TextConfig, *, is_stale: bool) -> None:
        try:
            membership = await self._loader.join_as_text_model(
                self.replica, config.loaded, config.parts
            )
        except Exception as error:  # A model's config and files can be wrong in any way.
            # Triton's own errors pass sooner, as when an engine is being restarted.
            seconds = 1 if isinstance(error, TritonError) else _RETRY_SECONDS
            version.retry_at = asyncio.get_running_loop().time() + seconds
            if is_stale or not version.text:
                self._retire(version.text)
                version.text, version.error = None, error
        else:
            self._retire(version.text)
            version.text, version.error, version.retry_at = membership, None, None
            model = membership.model
            ready = "%s, version %d: ready, with a context of %d tokens"
            log.info(ready, model.name, model.version, model.card.context_length)
            await self.read_adapters(config.loaded.model)
        await self._on_change()
        version.probe = None

    def _stop_serving_text(self, version: _Version) -> None:
        if version.probe:
            version.probe.cancel()
        self._retire(version.text)
        version.text_config = version.text = version.error = version.probe = None

    def _release(self, model: ModelVersion) -> None:
        version = self._versions.pop(model)
        self._stop_serving_text(version)
        self._retire(version.tensor)

    def _retire(self, membership: PoolMembership[Any, Any] | None) -> None:
        if membership:
            membership.model.pool.remove(membership.member)
            self._draining.append(membership.backend)
