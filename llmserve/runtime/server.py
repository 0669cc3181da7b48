"""`llmserve serve`: starting everything, and stopping it in the reverse order."""

import asyncio
import contextlib
import logging
import socket
from dataclasses import replace
from pathlib import Path

from llmserve.control.discovery import ReplicaWatcher
from llmserve.control.fleet import Fleet
from llmserve.control.loading import load_all
from llmserve.errors import UsageError
from llmserve.packaging.options import PackageOptions
from llmserve.packaging.package import package_for_serving
from llmserve.repository.layout import family_of, newest_of_each_family
from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles
from llmserve.repository.reader import checked_repository
from llmserve.repository.rollout import LoadPlan, plan_for
from llmserve.runtime.banner import welcome
from llmserve.runtime.frontend import Frontend
from llmserve.runtime.keys import read_keys
from llmserve.runtime.listener import address_of, listen, listen_with_others, url_of
from llmserve.runtime.local_triton import OWN, LocalTriton, listing
from llmserve.runtime.settings import Settings, is_loopback
from llmserve.runtime.signals import Shutdown, interruptible, run_until_signalled
from llmserve.runtime.workers import Workers
from llmserve.triton.embedded import require_bindings
from llmserve.triton.installation import find_or_install
from llmserve.triton.process import scratch_dir

log = logging.getLogger("llmserve")

_REMOTE_PATIENCE_SECONDS = 15


def run_server(settings: Settings) -> None:
    with interruptible(), _listen(settings) as listener, scratch_dir() as scratch:
        frontend = Frontend(settings, read_keys(settings), Profiles(), scratch)
        frontend.http.check_certificate()
        _warn(frontend, address_of(listener))
        profiles = _profiles(settings, _repository(settings, scratch))
        frontend, own = replace(frontend, profiles=profiles), None
        if profiles.repository and not settings.triton_url:
            if settings.in_process:
                require_bindings(frontends=settings.enable_kserve_frontends)
            installation = find_or_install()
            ports = settings.kserve_ports(address_of(listener), is_bundled=installation.is_bundled)
            own = LocalTriton(settings, installation, scratch, profiles.repository, ports, profiles)
            frontend = replace(frontend, launch=own.launch, preflight=own.preflight)
        shutdown = Shutdown(settings.drain_seconds)
        run_until_signalled(_serve(frontend, listener, own, shutdown), shutdown)


async def _serve(
    frontend: Frontend, listener: socket.socket, own: LocalTriton | None, shutdown: Shutdown
) -> None:
    settings = frontend.settings
    async with contextlib.AsyncExitStack() as stack:
        replica = supervisor = None
        if own:
            running = own.run(in_process=settings.in_process)
            replica, supervisor = await stack.enter_async_context(running)
        fleet = await stack.enter_async_context(frontend.fleet(replica))
        workers = Workers(frontend, listener.getsockname(), shutdown)
        stack.push_async_callback(workers.aclose)
        await stack.enter_async_context(frontend.answering(fleet, listener, shutdown))

        await (_load_own(own, fleet) if own else _load_remote(settings, fleet))
        for name, fault in fleet.registry.table.errors.items():
            log.warning("Not serving %s: %s", name, fault)
        fleet.start_polling()
        await workers.start(fleet.stored.unloadable)
        url = url_of(listener, "https" if settings.tls_cert else "http")
        print(welcome(url, fleet.registry, keyed=bool(frontend.keys.api)), flush=True)
        if supervisor:
            supervisor.on_dead_stub = fleet.replicas[OWN].fail
        await (supervisor.run() if supervisor else asyncio.Future())


async def _load_own(own: LocalTriton, fleet: Fleet) -> None:
    fleet.stored.unloadable = await own.load(fleet.replicas[OWN].replica.triton)
    await fleet.refresh()
    # In explicit mode, models may come later.
    is_final = own.plan or fleet.registry.table.errors
    if is_final and not (fleet.registry.table.listed or fleet.registry.table.tensor):
        raise UsageError(
            listing(fleet.registry.table.errors) or "no model in the repository can be served"
        )


async def _load_remote(settings: Settings, fleet: Fleet) -> None:
    async def load_on(watcher: ReplicaWatcher) -> None:
        triton, names, plan = watcher.replica.triton, settings.load_model, LoadPlan()
        if names == ["*"]:
            names = newest_of_each_family(row.name for row in await triton.index())
        for name in names:
            stored = fleet.repository and plan_for(fleet.repository, family_of(name))
            plan |= stored or {name: None}
        fleet.stored.unloadable |= await load_all(triton, plan, fleet.repository)

    await asyncio.gather(*map(load_on, fleet.replicas.values()))
    await fleet.refresh(_REMOTE_PATIENCE_SECONDS)


def _listen(settings: Settings) -> socket.socket:
    """Alone at first in any case, or a port that another llmserve shares would seem free."""
    listener = listen(settings.host, settings.port)
    if settings.workers == 1:
        return listener
    with listener:
        address = listener.getsockname()
    return listen_with_others(address)


def _warn(frontend: Frontend, address: str) -> None:
    settings = frontend.settings
    guarded = {api for apis, _, _ in settings.openai_restricted_api for api in apis}
    if not is_loopback(address):
        if not (frontend.keys.api or "inference" in guarded):
            log.warning("WARNING: anyone who can reach %s can use it. Set --api-key.", address)
        is_managed = frontend.keys.admin or "model-repository" in guarded
        if settings.model_control_mode == "explicit" and not is_managed:
            log.warning("WARNING: any client can load and unload models. Set --admin-key.")
    if settings.backend:
        log.info("--backend has no effect: each model's contract is told from its tensors")


def _repository(settings: Settings, scratch: Path) -> Path | None:
    if settings.models:
        names = settings.served_model_name or settings.models
        for source, name in zip(settings.models, names, strict=True):
            options = PackageOptions(
                kind=settings.engine,
                source=source,
                name=name,
                repository=scratch / "models",
                engine_arg=settings.engine_args,
                engine_python=settings.engine_python,
                max_batch_size=settings.max_batch_size,
            )
            package_for_serving(options)
        return scratch / "models"
    return checked_repository(settings.model_repository) if settings.model_repository else None


def _profiles(settings: Settings, repository: Path | None) -> Profiles:
    for_all = Profile(
        tokenizer=settings.tokenizer,
        chat_template=settings.chat_template,
        context_length=settings.context_length,
    )
    return Profiles(for_all, settings.profiles, repository)
