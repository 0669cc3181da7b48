"""Loads and unloads LoRA adapters, by changing the list that every engine follows.

An adapter is listed as pending first, and gets its name only once every engine has loaded it.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import POLL_SECONDS
from llmserve.control.model_control import ModelControl, as_conflict
from llmserve.protocol.adapters import (
    RUNTIME_ADAPTERS,
    Adapter,
    AdapterList,
    AdapterReport,
    adapter_file,
)
from llmserve.protocol.errors import Conflict, InvalidRequest, ModelNotFound, Unavailable
from llmserve.repository.adapters import stored_adapters, update_adapters
from llmserve.repository.layout import family_of
from llmserve.routing.route import Route
from llmserve.routing.table import adapter_name
from llmserve.routing.text_model import TextModel
from llmserve.triton.base import ModelVersion

_POLL_SECONDS = 0.1
_LOAD_SECONDS = 300
# A network file system may take this long to show a change on another host.
_NOTICE_SECONDS = 60
# By then, every other worker and frontend has asked the engines for their adapters.
_SETTLE_SECONDS = 1.5 * POLL_SECONDS


@dataclass(frozen=True)
class _Base:
    """Describes the version of a model that an adapter belongs to."""

    model: TextModel
    stored: ModelVersion
    file: Path

    def has(self, name: str, listed: AdapterList) -> bool:
        return bool(listed.adapters.get(name, name in self.model.card.adapters))


class AdapterControl:
    def __init__(self, control: ModelControl) -> None:
        self._control = control
        self._fleet = control.fleet

    async def load(
        self, name: str, path: str, model: str | None, version: int | None, *, in_place: bool
    ) -> None:
        """Returns once every reachable replica serves the adapter."""
        base = _only(await self._bases(model, version))
        self._check_name(name, base)
        adapter = Adapter(f"{name}#{secrets.token_hex(4)}", path)

        def check_is_new(listed: AdapterList) -> None:
            if base.has(name, listed) and not in_place:
                advice = "To replace it, set 'load_inplace', or pass --replace."
                message = f"The adapter {name!r} has already been loaded. {advice}"
                raise InvalidRequest(message, param="lora_name")
            if not self._fleet.lora_separator:
                _check_other_models(name, base)

        def propose(listed: AdapterList) -> None:
            check_is_new(listed)
            listed.pending.append((adapter, time.time() + _LOAD_SECONDS + _NOTICE_SECONDS))

        def withdraw(listed: AdapterList) -> None:
            listed.pending = [entry for entry in listed.pending if entry[0] != adapter]

        def commit(listed: AdapterList) -> None:
            check_is_new(listed)  # Another request may have taken the name meanwhile.
            withdraw(listed)
            listed.adapters[name] = replace(adapter, digest=digest)

        await _update(base, propose)
        try:
            digest = await self._wait_until_loaded(base, adapter)
            self._check_name(name, base)
            await _update(base, commit)
        except BaseException:
            with contextlib.suppress(Conflict):  # It expires by itself.
                await _update(base, withdraw)
            raise
        await self._wait_until_followed(base, name)

    async def unload(self, name: str, model: str | None, version: int | None) -> None:
        """Returns once no reachable replica serves the adapter. Its running requests carry on."""
        bases = await self._bases(model, version)
        served = self._fleet.registry.table.listed.get(name)
        if served and served.adapter and served.adapter != name:
            # With --lora-separator, the name that clients use also says which model is meant.
            bases = [base for base in bases if base.model.name == served.card.names[0]]
            name = served.adapter
        missing = ModelNotFound(f"The adapter {name!r} cannot be found.", param="lora_name")
        if not (holders := [base for base in bases if base.has(name, await _read(base))]):
            raise missing
        base = _only(holders)

        def remove(listed: AdapterList) -> None:
            if not base.has(name, listed):
                raise missing
            listed.adapters[name] = None
            if name not in base.model.card.adapters:
                del listed.adapters[name]

        await _update(base, remove)
        await self._wait_until_followed(base, name)

    async def _bases(self, model: str | None, version: int | None) -> list[_Base]:
        """Returns the versions that the request may mean, of which there is at least one."""
        await self._fleet.refresh(wait_seconds=0)
        registry = self._fleet.registry
        routes = list(registry.table.text.values())
        if model is not None:
            if registry.get(model).adapter:
                raise InvalidRequest(f"{model!r} is itself an adapter.", param="model")
            routes = [registry.table.by_name[model]]
        if not (able := [route for route in routes if _takes_adapters(route, version)]):
            for route in routes:
                route.pinned(version)  # The version may be what is wrong.
            raise Conflict(
                "Changing adapters at run time needs a model that was started with --enable-lora,"
                " on llmserve's vllm engine (on one node) or transformers engine, in this release"
                " on every replica. The tensorrt-llm engine and stock backends cannot do it."
            )
        return [self._base(route.pinned(version)) for route in able]

    def _base(self, route: Route[TextModel]) -> _Base:
        if not (repository := self._fleet.repository):
            raise Conflict("Adapters need --model-repository: the one that the replicas share.")
        for watcher in self._fleet.reachable:
            for stored in watcher.state.versions:
                if (family_of(stored.name), int(stored.version)) == (route.family, route.live):
                    file = adapter_file(repository / stored.name, stored.version)
                    return _Base(route.live_model, stored, file)
        raise Unavailable("Triton cannot be reached.")

    def _check_name(self, name: str, base: _Base) -> None:
        registry = self._fleet.registry
        public = adapter_name(base.model, name, self._fleet.lora_separator)
        route = registry.table.by_name.get(public)
        is_own = route and route.live_model.adapter and route.family == family_of(base.stored.name)
        stored = registry.table.public_names
        is_stored = public in stored or any(public in names for names in stored.values())
        if is_stored or (registry.family_of(public) and not is_own):
            message = f"The name {public!r} belongs to a model, or to another model's adapter."
            raise InvalidRequest(message, param="lora_name")

    async def _wait_until_loaded(self, base: _Base, adapter: Adapter) -> str:
        """Returns the digest of the adapter's files, once every engine has loaded them."""
        began, id_ = time.monotonic(), adapter.id
        async for reports in self._reports(base, _LOAD_SECONDS):
            for replica, report in reports:
                if reason := report.errors.get(id_):
                    message = f"The adapter cannot be loaded on {replica}: {reason.rstrip('.')}."
                    raise InvalidRequest(message, param="lora_path")
                has_noticed = id_ in report.loading or id_ in report.digests
                if not has_noticed and time.monotonic() - began > _NOTICE_SECONDS:
                    raise Conflict(f"{replica} does not answer, or has another model repository.")
            if reports and all(id_ in report.digests for _, report in reports):
                digest, *others = {report.digests[id_] for _, report in reports}
                if others:
                    message = "The replicas have different files at this path."
                    raise InvalidRequest(message, param="lora_path")
                return digest
        raise Unavailable(f"The adapter did not load within {_LOAD_SECONDS} seconds.")

    async def _wait_until_followed(self, base: _Base, name: str) -> None:
        async for reports in self._reports(base, _NOTICE_SECONDS):
            adapter = (await _read(base)).adapters.get(name)  # Another request may change it.
            wanted = adapter.id if adapter else None
            if all(report.serving.get(name) == wanted for _, report in reports):
                await asyncio.sleep(_SETTLE_SECONDS)
                await self._fleet.publish()
                return
        raise Unavailable("The change is stored, but a replica has yet to follow it.")

    async def _reports(
        self, base: _Base, seconds: float
    ) -> AsyncIterator[list[tuple[str, AdapterReport]]]:
        """Keeps yielding each engine's report with its replica's name, until the time is up."""

        async def ask(watcher: ReplicaWatcher) -> list[tuple[str, AdapterReport]]:
            # An engine that does not answer may be restarting, so it is waited for.
            reports = await watcher.read_adapters(base.stored) or [AdapterReport()]
            return [(watcher.replica.name, report) for report in reports]

        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            holders = [w for w in self._fleet.reachable if w.membership_of(base.stored)]
            yield [each for found in await asyncio.gather(*map(ask, holders)) for each in found]
            await asyncio.sleep(_POLL_SECONDS)


def _takes_adapters(route: Route[TextModel], version: int | None) -> bool:
    models = route.versions.get(route.live if version is None else version, ())
    return bool(models) and all(RUNTIME_ADAPTERS in model.card.extensions for model in models)


def _check_other_models(name: str, base: _Base) -> None:
    """Runs under the repository's lock, and so sees models and versions that are not served now."""
    for file in base.file.parent.glob("*.adapters.json"):
        is_own = family_of(file.name.rsplit(".", 3)[0]) == family_of(base.stored.name)
        if not is_own and stored_adapters(file).adapters.get(name):
            message = f"The name {name!r} belongs to another model's adapter, in {file.name}."
            raise InvalidRequest(message, param="lora_name")


def _only(bases: list[_Base]) -> _Base:
    if len(bases) > 1:
        names = ", ".join(base.model.name for base in bases)
        raise InvalidRequest(f"Set 'model', or pass --model, to one of: {names}.", param="model")
    return bases[0]


async def _read(base: _Base) -> AdapterList:
    with as_conflict():
        return await asyncio.to_thread(stored_adapters, base.file)


async def _update(base: _Base, change: Callable[[AdapterList], object]) -> None:
    with as_conflict():
        await asyncio.to_thread(update_adapters, base.file, change)
