"""`llmserve serve`: starting everything, and stopping it in the reverse order."""

import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from llmserve.api.access import Access
from llmserve.api.app import create_app
from llmserve.api.wire import Reading
from llmserve.cli.errors import UsageError
from llmserve.cli.examining import checked_repository
from llmserve.cli.lifetime import answering, in_background, interruptible, run_until_signalled
from llmserve.cli.listener import address_of, listen, url_of
from llmserve.cli.own_triton import Connection, OwnTriton, listing
from llmserve.cli.packaging import package_models
from llmserve.cli.settings import Settings, is_loopback
from llmserve.cli.tuning import tune
from llmserve.cli.welcome import welcome
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.metrics.sources import Scraper, http_source
from llmserve.repository.profile import Profile
from llmserve.serving.catalog import Catalog
from llmserve.serving.control import ModelControl
from llmserve.serving.discovery import Discovery
from llmserve.serving.loading import load_all
from llmserve.serving.model import Prompting
from llmserve.serving.profiles import Profiles
from llmserve.triton.client import Tls, TritonClient
from llmserve.triton.embedded import require_bindings
from llmserve.triton.installation import find_or_install
from llmserve.triton.process import scratch_dir

log = logging.getLogger("llmserve")

_REMOTE_PATIENCE_SECONDS = 15
_PROMPTING = {
    *("tool_call_parser", "reasoning_parser", "schema_in_prompt"),
    *("default_max_tokens", "max_tool_call_parse_bytes"),
}


def run_server(settings: Settings) -> None:
    with (
        interruptible(),
        listen(settings.host, settings.port) as listener,
        scratch_dir() as scratch,
    ):
        if not (
            settings.api_key or settings.openai_restricted_api or is_loopback(address_of(listener))
        ):
            log.warning(
                "WARNING: anyone who can reach %s can use it. Set --api-key.", settings.host
            )
        if settings.backend:
            log.info("--backend has no effect: each model's contract is told from its tensors")
        profiles = _profiles(settings, _repository(settings, scratch))
        if profiles.repository and not settings.triton_url:
            if settings.in_process:
                require_bindings(frontends=settings.enable_kserve_frontends)
            installation = find_or_install()
            ports = settings.kserve_ports(address_of(listener), is_bundled=installation.is_bundled)
            own = OwnTriton(settings, installation, scratch, profiles.repository, ports, profiles)
            connecting = own.run(in_process=settings.in_process)
        else:
            connecting = _remote(settings)
        run_until_signalled(_serve(settings, listener, connecting, profiles))


async def _serve(
    settings: Settings,
    listener: socket.socket,
    connecting: AbstractAsyncContextManager[Connection],
    profiles: Profiles,
) -> None:
    prompting = Prompting(**settings.model_dump(include=_PROMPTING))
    verbosity = settings.uvicorn_log_level or (
        "info" if settings.log_level == "debug" else "warning"
    )
    async with connecting as connection:
        tune()
        catalog, metrics = Catalog(settings.lora_separator), FrontendMetrics()
        discovery = Discovery(connection.triton, catalog, profiles, prompting)
        control = ModelControl(connection.triton, catalog, discovery, connection.fault_in)
        app = create_app(
            catalog,
            metrics,
            Scraper(metrics.expose, connection.metrics, connection.engines_dir).scrape,
            _access(settings),
            Reading(settings.ignore_unknown_fields, settings.http_max_input_size),
            control if settings.model_control_mode == "explicit" else None,
        )
        async with answering(app, listener, verbosity, discovery.close):
            await _load(settings, connection, discovery, catalog)
            print(welcome(url_of(listener), catalog, keyed=bool(settings.api_key)), flush=True)
            async with in_background(discovery.follow()):
                raise await connection.death()


async def _load(
    settings: Settings, connection: Connection, discovery: Discovery, catalog: Catalog
) -> None:
    faults = await load_all(connection.triton, connection.to_load)
    discovery.unloadable = connection.unloadable | faults
    await discovery.refresh(_REMOTE_PATIENCE_SECONDS if settings.triton_url else None)
    # A remote Triton's models, and those of explicit mode, may come later.
    is_final = not settings.triton_url and (connection.to_load or discovery.faults)
    if (
        is_final
        and not catalog.listed
        and (discovery.faults or not settings.enable_kserve_frontends)
    ):
        raise UsageError(listing(discovery.faults) or "no model in the repository generates text")
    for name, fault in discovery.faults.items():
        log.warning("Not serving %s: %s", name, fault)


@contextlib.asynccontextmanager
async def _remote(settings: Settings) -> AsyncIterator[Connection]:
    files = (settings.triton_ca, settings.triton_client_key, settings.triton_client_cert)
    tls = None
    if settings.triton_tls or any(files):
        tls = Tls(*(file.read_bytes() if file else None for file in files))
    async with contextlib.AsyncExitStack() as stack:
        client = TritonClient(settings.triton_url[0], tls, settings.triton_header)
        stack.push_async_callback(client.aclose)
        metrics = None
        for url in settings.triton_metrics_url:
            metrics = await stack.enter_async_context(http_source(url))
        to_load = settings.load_model
        if to_load == ["*"]:
            to_load = sorted({row.name for row in await client.index()})
        yield Connection(client, metrics, to_load=to_load)


def _repository(settings: Settings, scratch: Path) -> Path | None:
    if settings.models:
        package_models(settings, scratch / "models")
        return scratch / "models"
    return checked_repository(settings.model_repository) if settings.model_repository else None


def _profiles(settings: Settings, repository: Path | None) -> Profiles:
    for_all = Profile(
        tokenizer=settings.tokenizer,
        chat_template=settings.chat_template,
        context_length=settings.context_length,
    )
    return Profiles(for_all, settings.profiles, repository)


def _access(settings: Settings) -> Access:
    restricted = {
        api: (name, value) for apis, name, value in settings.openai_restricted_api for api in apis
    }
    return Access(settings.api_key, settings.public_metrics, restricted)
