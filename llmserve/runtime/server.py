"""Runs `llmserve serve`: starts Triton, the frontend and its workers, and stops them in reverse."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.flags import Flags
from llmserve.control.fleet import Fleet
from llmserve.control.loads import Loads
from llmserve.control.supervisor import Supervisor
from llmserve.errors import UsageError, join_errors
from llmserve.inference.keys import Keyring
from llmserve.logs import announce, log
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.package import package_for_serving
from llmserve.repository.layout import family_of, folder_name, newest_of_each_family
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import checked_repository
from llmserve.repository.rollout import LoadPlan, plan_for
from llmserve.runtime.banner import banner
from llmserve.runtime.frontend import REMOTE_STARTUP_SECONDS, Frontend
from llmserve.runtime.headless import run_headless
from llmserve.runtime.keys import read_keys
from llmserve.runtime.listener import address_of, listen, listen_shared, url_of
from llmserve.runtime.local_triton import LOCAL_REPLICA, LocalTriton
from llmserve.runtime.model_settings import ModelSettings
from llmserve.runtime.reloading import WatchedFiles
from llmserve.runtime.settings import Settings, is_loopback
from llmserve.runtime.signals import Shutdown, interruptible, on_hangup, run_until_signalled
from llmserve.runtime.workers import Workers
from llmserve.triton.embedded import require_bindings
from llmserve.triton.installation import find_or_install
from llmserve.triton.process import scratch_dir


class _Secrets(NamedTuple):
    keys: WatchedFiles
    certificate: WatchedFiles


def run_server(settings: Settings) -> None:
    if settings.hf_token:
        os.environ["HF_TOKEN"] = settings.hf_token  # Engines inherit it.
    if settings.headless:
        with interruptible(), scratch_dir() as scratch:
            run_headless(None, _repository(settings, scratch), {}, log_level=settings.log_level)
        return
    with interruptible(), _listen(settings) as listener, scratch_dir() as scratch:
        secrets = _Secrets(
            WatchedFiles("the keys", [settings.api_key_file, settings.admin_key_file]),
            WatchedFiles("the certificate", [settings.tls_cert, settings.tls_key]),
        )
        frontend = Frontend(settings, Keyring(read_keys(settings)), Profiles(), scratch)
        frontend.http.check_certificate()
        _warn(frontend, address_of(listener))
        repository = _repository(settings, scratch)
        profiles = _profiles(settings, repository)
        flags = Flags([scratch, repository] if repository else [scratch])
        loads, local = Loads(repository, flags, settings.load_timeout, may_use_gpus=True), None
        if repository and not settings.triton_url:
            if settings.in_process:
                require_bindings(frontends=settings.enable_kserve_frontends)
            installation = find_or_install()
            ports = settings.kserve_ports(address_of(listener), is_bundled=installation.is_bundled)
            local = LocalTriton(settings, installation, scratch, repository, ports, profiles)
            frontend = replace(frontend, launch=local.launch, preflight=local.preflight)
            loads = local.loads
        frontend = replace(frontend, profiles=profiles, loads=loads)
        shutdown = Shutdown(settings.drain_seconds)
        run_until_signalled(_serve(frontend, listener, local, secrets, shutdown), shutdown)


async def _serve(
    frontend: Frontend,
    listener: socket.socket,
    local: LocalTriton | None,
    secrets: _Secrets,
    shutdown: Shutdown,
) -> None:
    settings = frontend.settings
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(frontend.store())
        replica = supervisor = None
        if local:
            running = local.run(in_process=settings.in_process)
            replica, supervisor = await stack.enter_async_context(running)
        fleet = await stack.enter_async_context(frontend.fleet(replica))
        workers = Workers(frontend, listener.getsockname(), shutdown)
        stack.push_async_callback(workers.aclose)
        await stack.enter_async_context(_reloading(frontend, workers, secrets))
        await stack.enter_async_context(frontend.serving(fleet, store, listener, shutdown))

        # It starts before the loads, because it is what ends one that hangs.
        supervising = asyncio.ensure_future(supervisor.run() if supervisor else asyncio.Future())
        stack.callback(supervising.cancel)
        if supervisor:
            supervisor.on_dead_stub = fleet.replicas[LOCAL_REPLICA].fail
        with fleet.starting():
            if local and supervisor:
                await _load_local(local, supervisor, fleet)
            else:
                await _load_remote(frontend, fleet)
        await workers.start(fleet.stored.unloadable)
        url = url_of(listener, "https" if settings.tls_cert else "http")
        announce(banner(url, fleet.registry.table, needs_key=frontend.keyring.has_api_keys))
        await supervising


@contextlib.asynccontextmanager
async def _reloading(
    frontend: Frontend, workers: Workers, secrets: _Secrets
) -> AsyncIterator[None]:
    def load_keys(contents: dict[Path, bytes]) -> None:
        frontend.keyring.replace(read_keys(frontend.settings, contents))
        workers.reload()

    def load_certificate(_: object) -> None:
        frontend.http.check_certificate()
        workers.reload()

    def ask() -> None:
        for files in secrets:
            files.ask()

    with contextlib.ExitStack() as stack:
        stack.callback(asyncio.create_task(secrets.keys.run(load_keys)).cancel)
        stack.callback(asyncio.create_task(secrets.certificate.run(load_certificate)).cancel)
        # An embedded Triton's stubs outlive the terminal only by inheriting that SIGHUP is ignored.
        if not frontend.settings.in_process:
            stack.enter_context(on_hangup(ask))
        yield


async def _load_local(local: LocalTriton, supervisor: Supervisor, fleet: Fleet) -> None:
    fleet.stored.unloadable = await local.load(supervisor)
    await fleet.refresh(local.loads.seconds)
    table = fleet.registry.table
    # In explicit mode the plan may be empty, and models may be loaded later.
    if (local.plan or table.errors) and not (table.listed or table.tensor):
        raise UsageError(join_errors(table.errors) or "no model in the repository can be served")


async def _load_remote(frontend: Frontend, fleet: Fleet) -> None:
    async def load_on(watcher: ReplicaWatcher) -> None:
        triton, names, plan = watcher.replica.triton, frontend.settings.load_model, LoadPlan()
        if names == ["*"]:
            names = newest_of_each_family(row.name for row in await triton.index())
        for name in names:
            stored = fleet.repository and plan_for(fleet.repository, family_of(name))
            plan |= stored or {name: None}
        errors = await frontend.loads.load_all(triton, plan)
        fleet.stored.unloadable |= errors

    await asyncio.gather(*map(load_on, fleet.replicas.values()))
    await fleet.refresh(REMOTE_STARTUP_SECONDS)


def _listen(settings: Settings) -> socket.socket:
    """Binds the port exclusively first, or one that another llmserve shares would seem free."""
    listener = listen(settings.host, settings.port)
    if settings.workers == 1:
        return listener
    with listener:
        address = listener.getsockname()
    return listen_shared(address)


def _warn(frontend: Frontend, address: str) -> None:
    settings = frontend.settings
    restricted = {api for apis, _, _ in settings.openai_restricted_api for api in apis}
    if not is_loopback(address):
        if not (frontend.keyring.has_api_keys or "inference" in restricted):
            log.warning("WARNING: anyone who can reach %s can use it. Set --api-key.", address)
        has_admin_key = frontend.keyring.has_admin_keys or "model-repository" in restricted
        if settings.model_control_mode == "explicit" and not has_admin_key:
            log.warning("WARNING: any client can load and unload models. Set --admin-key.")
    if settings.backend:
        log.info("--backend has no effect: each model's contract is recognised from its tensors")


def _profiles(settings: Settings, repository: Path | None) -> Profiles:
    defaults = settings.model_dump(include={"tokenizer", "chat_template", "context_length"})
    by_model = dict(settings.profiles)
    for model in settings.each_model():
        if model.profile.model_fields_set:
            name = folder_name(model.name)
            by_model[name] = by_model.get(name, Profile()).updated(model.profile)
    return Profiles(Profile(**defaults), by_model, repository)


def _package_options(model: ModelSettings, settings: Settings, repository: Path) -> PackageOptions:
    names: Any = model.served_model_name
    return PackageOptions(
        kind=model.engine or settings.engine,
        source=model.model,
        name=model.name,
        repository=repository,
        tokenizer=model.tokenizer,
        adapter=model.lora_modules,
        engine_arg=model.engine_args | ({"served_model_name": names} if names[1:] else {}),
        engine_python=model.engine_python,
        max_batch_size=settings.max_batch_size,
    )


def _repository(settings: Settings, scratch: Path) -> Path | None:
    if settings.models:
        for model in settings.each_model():
            package_for_serving(_package_options(model, settings, scratch / "models"))
        return scratch / "models"
    return checked_repository(settings.model_repository) if settings.model_repository else None
