"""One frontend process, wired together from the settings."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from llmserve.api.access import Access
from llmserve.api.app import create_app
from llmserve.api.exchange import Door
from llmserve.api.records import Recording
from llmserve.api.tracing import Tracer
from llmserve.api.wire import Reading
from llmserve.backends.pool import PoolPolicy
from llmserve.cli.examining import Preflight
from llmserve.cli.keys import Keys
from llmserve.cli.lifetime import Stopping
from llmserve.cli.listener import Http, address_of
from llmserve.cli.own_triton import EngineFeeds
from llmserve.cli.remote import RemoteReplicas
from llmserve.cli.settings import Settings, is_loopback
from llmserve.cli.tuning import tune
from llmserve.metrics.frontend import FrontendMetrics
from llmserve.metrics.outlet import serve_metrics
from llmserve.metrics.sources import Feed, Scraper, socket_feeds
from llmserve.serving.admission import Admission, Capacity
from llmserve.serving.catalog import Catalog
from llmserve.serving.control import ModelControl
from llmserve.serving.fleet import Fleet
from llmserve.serving.model import Prompting
from llmserve.serving.offering import Offering
from llmserve.serving.profiles import Profiles
from llmserve.serving.replica import Replica
from llmserve.triton.launch import Launch

_LARGEST_BODIES_AT_ONCE = 4
_PROMPTING = {
    *("tool_call_parser", "reasoning_parser", "schema_in_prompt"),
    *("default_max_tokens", "max_tool_call_parse_bytes"),
}


@dataclass(frozen=True)
class Frontend:
    """All that a worker needs to know, and so what the first one sends to the others."""

    settings: Settings
    keys: Keys
    profiles: Profiles
    scratch: Path
    launch: Launch | None = None
    preflight: Preflight | None = None
    worker: int = 0

    @contextlib.asynccontextmanager
    async def fleet(self, own: Replica | None) -> AsyncIterator[Fleet]:
        settings = self.settings
        prompting = Prompting(**settings.model_dump(include=_PROMPTING))
        policy = PoolPolicy(settings.routing, settings.engine_timeout)
        catalog = Catalog(settings.lora_separator, settings.required_model)
        fleet = Fleet(catalog, Offering(self.profiles, prompting, policy))
        if own:
            fleet.join(own)
        async with RemoteReplicas(settings, fleet).followed():
            yield fleet

    @contextlib.asynccontextmanager
    async def answering(
        self, fleet: Fleet, listener: socket.socket, stopping: Stopping
    ) -> AsyncIterator[None]:
        settings, admission, has_team = self.settings, self.admission(), self.settings.workers > 1
        metrics = FrontendMetrics({"worker": str(self.worker)} if has_team else {})
        metrics.watch_load(lambda: admission.running, lambda: admission.queued)
        metrics.watch_models(fleet.catalog.states)
        outlet = self.scratch / f"worker{self.worker}.prom"
        reading = Reading(settings.ignore_unknown_fields, settings.http_max_input_size)
        engine_feeds: Callable[[], list[Feed]] = EngineFeeds(self.launch) if self.launch else list
        tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
        app = create_app(
            Door(fleet.catalog, metrics, admission, reading),
            Scraper(lambda: self._feeds(fleet, outlet, engine_feeds()), metrics.expose).scrape,
            self._access(listener),
            ModelControl(fleet, self.preflight.faults) if self.preflight else ModelControl(fleet),
            lambda: not (self.launch and self.launch.hopeless_mark.exists()),
            Recording(settings.log_requests, settings.log_prompts, tracer),
        )
        tune()
        with contextlib.closing(await serve_metrics(outlet, metrics.expose)):
            async with self.http.answering(app, listener):
                try:
                    yield
                finally:
                    admission.is_closed = True
                    await stopping.wait_until(lambda: not admission.open_tickets)
                    fleet.close()

    @property
    def http(self) -> Http:
        settings = self.settings
        verbosity = settings.uvicorn_log_level or "warning"
        return Http(verbosity, settings.tls_cert, settings.tls_key, settings.client_timeout)

    def admission(self) -> Admission:
        settings = self.settings
        queued = settings.max_queued_requests
        capacity = Capacity(
            settings.max_concurrent_requests,
            settings.max_concurrent_requests if queued is None else queued,
            max(Capacity.body_bytes, _LARGEST_BODIES_AT_ONCE * settings.http_max_input_size),
        )
        if settings.workers == 1:
            return Admission(self.keys.allowances, capacity)
        shared = self.scratch / "ledger", settings.workers, self.worker
        return Admission(self.keys.allowances, capacity, shared)

    def _feeds(self, fleet: Fleet, outlet: Path, engines: list[Feed]) -> Iterator[Feed]:
        yield from socket_feeds("workers", self.scratch, but=outlet)
        yield from engines
        for name, discovery in fleet.replicas.items():
            if read := discovery.replica.metrics:
                yield Feed("triton", read) if self.launch else Feed("replica", read, name)

    def _access(self, listener: socket.socket) -> Access:
        settings = self.settings
        restrictions = settings.openai_restricted_api
        return Access(
            self.keys.api,
            self.keys.admin,
            settings.model_control_mode == "explicit" or is_loopback(address_of(listener)),
            settings.public_metrics,
            {api: (name, value) for apis, name, value in restrictions for api in apis},
            settings.cors_origin,
        )
