"""Wires one frontend process together from the settings."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from llmserve.api.app import create_app
from llmserve.api.auth import AccessPolicy
from llmserve.api.handler import AppState
from llmserve.api.parsing import BodyOptions
from llmserve.api.request_log import LogOptions
from llmserve.api.root_path import RootPathMiddleware
from llmserve.api.tracing import Tracer
from llmserve.control.fleet import Fleet
from llmserve.control.loader import ModelLoader, Replica
from llmserve.control.loads import Loads
from llmserve.control.mending import mend_rollouts
from llmserve.control.model_control import ModelControl
from llmserve.inference.admission import Admission, Capacity
from llmserve.inference.keys import Keyring
from llmserve.inference.shared_limits import SharedLimits
from llmserve.metrics.exporter import serve_metrics
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.metrics.sources import Scraper, Source, socket_sources
from llmserve.repository.profiles import Profiles
from llmserve.routing.balancer import BalancerOptions
from llmserve.routing.registry import ModelRegistry
from llmserve.routing.text_model import PromptOptions
from llmserve.runtime.listener import HttpServer, address_of
from llmserve.runtime.local_triton import engine_sources
from llmserve.runtime.preflight import Preflight
from llmserve.runtime.remote_triton import RemoteReplicas
from llmserve.runtime.settings import Settings, is_loopback
from llmserve.runtime.signals import Shutdown
from llmserve.runtime.tuning import tune
from llmserve.state.base import Store, StoreError, probe
from llmserve.state.urls import open_store
from llmserve.triton.launch import Launch

# At start-up, a frontend waits this long for the models of a remote Triton.
REMOTE_STARTUP_SECONDS = 15
_MAX_SIZE_BODIES_AT_ONCE = 4


@dataclass(frozen=True)
class Frontend:
    """Holds a frontend's configuration. The first process pickles it for the other workers."""

    settings: Settings
    keyring: Keyring
    profiles: Profiles
    scratch: Path
    launch: Launch | None = None
    preflight: Preflight | None = None
    loads: Loads = field(default_factory=Loads)
    worker: int = 0

    @contextlib.asynccontextmanager
    async def fleet(self, local: Replica | None) -> AsyncIterator[Fleet]:
        settings = self.settings
        prompting = settings.model_dump(include={each.name for each in fields(PromptOptions)})
        balancing = BalancerOptions(settings.routing, settings.engine_timeout)
        loader = ModelLoader(self.profiles, PromptOptions(**prompting), balancing)
        fleet = Fleet(ModelRegistry(settings.required_model), loader, settings.lora_separator)
        if local:
            fleet.join(local)
        async with RemoteReplicas(settings, fleet).watching():
            yield fleet

    @contextlib.asynccontextmanager
    async def store(self) -> AsyncIterator[Store | None]:
        if not self.settings.store_responses:
            yield None
            return
        async with contextlib.aclosing(self._open_store()) as store:
            # This logs a store that is down, but most requests can be served without it.
            with contextlib.suppress(StoreError):
                await probe(store)
            yield store

    @contextlib.asynccontextmanager
    async def serving(
        self, fleet: Fleet, store: Store | None, listener: socket.socket, shutdown: Shutdown
    ) -> AsyncIterator[None]:
        """Serves HTTP. On the way out, it refuses new requests and drains the running ones."""
        settings, admission = self.settings, self.admission()
        metrics = FrontendMetrics({"worker": str(self.worker)} if settings.workers > 1 else {})
        metrics.watch_load(lambda: admission.running, lambda: admission.queued)
        metrics.model_states = fleet.registry.states
        own_socket = self.scratch / f"worker{self.worker}.prom"
        body_options = BodyOptions(
            settings.ignore_unknown_fields,
            settings.http_max_input_size,
            settings.allowed_media_domains,
        )
        engines: Callable[[], list[Source]] = engine_sources(self.launch) if self.launch else list
        tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
        scraper = Scraper(lambda: [*self._sources(fleet, own_socket, engines())], metrics.expose)
        check = self.preflight.load_errors if self.preflight else lambda _: {}
        control = ModelControl(fleet, check, self.loads)
        app = create_app(
            AppState(fleet.registry, metrics, admission, body_options, store),
            scraper.scrape,
            self._access(listener),
            control,
            lambda: not (self.launch and self.launch.unrecoverable_marker.exists()),
            LogOptions(settings.log_requests, settings.log_prompts, tracer),
        )
        if settings.root_path:
            app.add_middleware(RootPathMiddleware, settings.root_path)
        tune()
        with contextlib.closing(await serve_metrics(own_socket, metrics.expose)):
            async with self._sharing_limits(admission, metrics), self.http.serving(app, listener):
                mending = None if self.worker else asyncio.create_task(mend_rollouts(control))
                try:
                    yield
                finally:
                    if mending:
                        mending.cancel()
                    admission.is_closed = True
                    await shutdown.wait_until(lambda: not admission.open_slots)
                    fleet.close()

    @contextlib.asynccontextmanager
    async def _sharing_limits(
        self, admission: Admission, metrics: FrontendMetrics
    ) -> AsyncIterator[None]:
        settings = self.settings
        if self.worker or not settings.state_url:
            yield
            return
        # It has connections of its own, so that stored responses cannot hold it up.
        async with contextlib.aclosing(self._open_store()) as store:
            limits = SharedLimits(admission, store)
            metrics.watch_shared_limits(lambda: limits.is_working)
            sharing = asyncio.create_task(limits.run())
            try:
                yield
            finally:
                sharing.cancel()

    def _open_store(self) -> Store:
        settings = self.settings
        limits = settings.response_ttl, settings.state_max_bytes
        return open_store(settings.state_url, self.scratch, *limits)

    @cached_property
    def http(self) -> HttpServer:
        settings = self.settings
        verbosity = settings.uvicorn_log_level or "warning"
        return HttpServer(verbosity, settings.tls_cert, settings.tls_key, settings.client_timeout)

    def admission(self) -> Admission:
        settings = self.settings
        queued = settings.max_queued_requests
        capacity = Capacity(
            settings.max_concurrent_requests,
            settings.max_concurrent_requests if queued is None else queued,
            max(Capacity.body_bytes, _MAX_SIZE_BODIES_AT_ONCE * settings.http_max_input_size),
        )
        if settings.workers == 1:
            return Admission(self.keyring, capacity)
        shared = self.scratch / "counters", settings.workers, self.worker
        return Admission(self.keyring, capacity, shared)

    def _sources(self, fleet: Fleet, own_socket: Path, engines: list[Source]) -> Iterator[Source]:
        yield from socket_sources("workers", self.scratch, exclude=own_socket)
        yield from engines
        for name, watcher in fleet.replicas.items():
            if read := watcher.replica.metrics:
                yield Source("triton", read) if self.launch else Source("replica", read, name)

    def _access(self, listener: socket.socket) -> AccessPolicy:
        settings = self.settings
        restrictions = settings.openai_restricted_api
        return AccessPolicy(
            self.keyring,
            settings.model_control_mode == "explicit" or is_loopback(address_of(listener)),
            settings.public_metrics,
            {api: (name, value) for apis, name, value in restrictions for api in apis},
            settings.cors_origin,
        )
