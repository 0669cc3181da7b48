"""Runs `llmserve triton`: a Triton for remote frontends, with its metrics and health routes."""

import asyncio
import contextlib
import socket
from dataclasses import replace
from pathlib import Path

from llmserve.api.health import create_health_app
from llmserve.backends.recognition import generates_text, should_list_tensor_model
from llmserve.backends.steps import StepBackend
from llmserve.control.supervisor import Supervisor
from llmserve.errors import UsageError, join_errors
from llmserve.logs import announce, log
from llmserve.metrics.sources import Scraper, Source
from llmserve.protocol.errors import Unavailable
from llmserve.repository.reader import checked_repository
from llmserve.runtime.listener import HttpServer, address_of, listen, url_of
from llmserve.runtime.local_triton import LocalTriton, engine_sources
from llmserve.runtime.preflight import install_all_requirements
from llmserve.runtime.settings import ReplicaSettings
from llmserve.runtime.signals import Shutdown, interruptible, run_until_signalled
from llmserve.triton.base import ModelVersion, Triton, load_failures
from llmserve.triton.errors import TritonError
from llmserve.triton.installation import find_or_install
from llmserve.triton.launch import Ports
from llmserve.triton.process import scratch_dir
from llmserve.triton.security import Security, ServerTls
from llmserve.triton.tensors import Signature


def run_replica(settings: ReplicaSettings) -> None:
    assert settings.model_repository
    with (
        interruptible(),
        listen(settings.host, settings.metrics_port, "--metrics-port") as listener,
        scratch_dir() as scratch,
    ):
        repository = checked_repository(settings.model_repository)
        security = _security(settings, scratch)
        installation = find_or_install()
        ports = settings.ports(address_of(listener), is_bundled=installation.is_bundled)
        ports = replace(ports, grpc_security=security)
        local = LocalTriton(settings, installation, scratch, repository, ports)
        if local.launch.explicit_control and installation.private_python:
            # A frontend's load request goes straight to Triton, so install all packages now.
            install_all_requirements(installation.private_python, repository)
        shutdown = Shutdown(settings.drain_seconds)
        run_until_signalled(_serve(local, listener, ports, shutdown), shutdown)


def _security(settings: ReplicaSettings, scratch: Path) -> Security:
    tls = None
    if certificate := settings.grpc_tls_cert:
        key = settings.grpc_tls_key or certificate
        tls = ServerTls.stage(scratch, certificate, key, settings.grpc_client_ca)
    elif settings.triton_api_key:
        log.warning("Without --grpc-tls-cert, anyone who can watch the network can copy the key")
    return Security(tls, settings.triton_api_key)


async def _serve(
    local: LocalTriton, listener: socket.socket, ports: Ports, shutdown: Shutdown
) -> None:
    is_loading, engines = True, engine_sources(local.launch)

    async def check_ready() -> None:
        if is_loading or shutdown.has_begun or not await _can_serve(replica.triton):
            raise Unavailable("No model can serve.")

    def sources() -> list[Source]:
        assert replica.metrics
        return [*engines(), Source("triton", replica.metrics)]

    async with local.run() as (replica, supervisor):
        is_unrecoverable = local.launch.unrecoverable_marker.exists
        app = create_health_app(
            Scraper(sources).scrape, check_ready, lambda: not is_unrecoverable()
        )
        async with HttpServer().serving(app, listener):
            # It starts before the loads, because it is what ends one that hangs.
            supervising = asyncio.create_task(supervisor.run())
            try:
                loaded = await _load(local, supervisor, replica.triton)
                is_loading = False
                _say_ready(loaded, url_of(listener), ports)
                await supervising
            finally:
                supervising.cancel()
                if not is_loading:
                    await shutdown.wait_until(supervisor.drain())


async def _load(local: LocalTriton, supervisor: Supervisor, triton: Triton) -> set[str]:
    """Returns the names of the models that have loaded, or raises if none of them can serve."""
    errors = await local.load(supervisor)
    index = await triton.index()
    errors = load_failures(index) | errors
    if errors and not await _can_serve(triton):
        raise UsageError(join_errors(errors))
    for name, error in errors.items():
        log.warning("Not serving %s: %s", name, error)
    return {row.name for row in index if row.state == "READY"}


def _say_ready(names: set[str], url: str, ports: Ports) -> None:
    tls, key = ports.grpc_security.tls, ports.grpc_security.key
    host = tls.name if tls else url.removeprefix("http://").rpartition(":")[0]
    flags = [f"--triton-url {host}:{ports.grpc}"]
    if tls:
        flags.append("--triton-ca FILE")
    if tls and tls.client_authority:
        flags.append("--triton-client-cert FILE --triton-client-key FILE")
    if key:
        flags.append("--triton-api-key KEY")
    announce(
        f"\nTriton has loaded {', '.join(sorted(names)) or 'nothing'}. For a frontend:\n\n"
        f"  llmserve serve {' '.join(flags)} --triton-metrics-url {url}/metrics\n"
    )


async def _can_serve(triton: Triton) -> bool:
    with contextlib.suppress(TritonError):
        for row in await triton.index():
            model = ModelVersion(row.name, row.version)
            if row.state != "READY":
                continue
            signature = Signature(await triton.config(model))
            if StepBackend.fits(signature):
                if await StepBackend.answers(triton, model):
                    return True
            elif generates_text(signature) or should_list_tensor_model(signature):
                return True
    return False
