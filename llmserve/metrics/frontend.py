"""Defines the frontend's own metrics, which measure requests as clients experience them.

Triton's counters cannot stand in for these. It counts a success at dispatch, counts aborts and
readiness pings as requests, and leaves generation out of its durations.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Gauge

from llmserve.metrics.counters import Counter, Histogram
from llmserve.metrics.exporter import LabelledRegistry

_SHORT = (0.001, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
_LONG = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class FrontendMetrics:
    def __init__(self, labels: Mapping[str, str] = {}) -> None:
        registry = self.registry = CollectorRegistry()
        self._labelled = LabelledRegistry(registry, labels)
        self.routes: set[str] = set()
        """Each inference route adds its label here, so that its failures are counted from zero."""
        self.model_states: Callable[[], Mapping[str, bool]] = dict
        help_text = "Whether the model has a replica that is in service."
        self._available = Gauge("llmserve_model_available", help_text, ["model"], registry=registry)
        prometheus_client.ProcessCollector(registry=registry)

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(registry, f"llmserve_{name}", help_text, ["model", *labels])

        def histogram(name: str, help_text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(registry, f"llmserve_{name}", help_text, ["model"], buckets)

        self.requests = counter("requests", "Requests, by how they ended.", "route", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that ran.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated for clients.")
        self.key_requests = counter(
            "key_requests", "Requests, by their key's name.", "key_name", "outcome"
        )
        self.key_tokens = counter(
            "key_tokens", "Prompt and completion tokens, by their key's name.", "key_name", "kind"
        )
        self.structured_outputs = counter(
            "structured_outputs", "Constrained outputs, by the result of verifying them.", "outcome"
        )
        self.beams = counter("retrieval_beams", "Beams, by whether they named an item.", "outcome")
        self.retries = counter("retries", "Requests run again on another replica or version.")
        self.stored_responses = counter(
            "stored_responses", "Responses to be stored, by whether they were.", "outcome"
        )
        self.first_token = histogram(
            "time_to_first_token_seconds", "Time from arrival to the first token.", _LONG
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "Time between the tokens of one choice.", _SHORT
        )
        self.duration = histogram(
            "request_duration_seconds", "Time from arrival to a successful end.", _LONG
        )

    def watch_load(self, running: Callable[[], float], queued: Callable[[], float]) -> None:
        gauge = partial(Gauge, namespace="llmserve_requests", registry=self.registry)
        gauge("running", "Requests that have been admitted.").set_function(running)
        gauge("queued", "Requests that wait for --max-concurrent-requests.").set_function(queued)

    def watch_shared_limits(self, is_working: Callable[[], bool]) -> None:
        help_text = "Whether keys' limits are being counted together with other frontends."
        Gauge("llmserve_limits_shared", help_text, registry=self.registry).set_function(is_working)

    def expose(self) -> str:
        self._available.clear()
        for model, is_available in self.model_states().items():
            self._available.labels(model).set(is_available)
            # `rate()` cannot see the event that creates a series, and a first failure matters.
            self.structured_outputs.of(model, "failed")
            self.stored_responses.of(model, "failed")
            for route in sorted(self.routes):
                self.requests.of(model, route, "failed")
        return self._labelled.expose()


class RequestMeter:
    """Measures one request. Its model label is empty until the name is known to be served."""

    def __init__(self, metrics: FrontendMetrics, route: str, key_name: str | None = None) -> None:
        self._metrics = metrics
        self._route = route
        self._key_name = key_name or "unnamed"
        self.model = ""
        self.prompt_tokens = self.completion_tokens = self.retries = 0
        self.first_token_seconds: float | None = None
        self._arrived = time.monotonic()
        self._latest: dict[int, float] = {}

    def identify(self, model: str) -> None:
        self.model = model
        self._between_tokens = self._metrics.between_tokens.of(model)

    def token(self, choice: int) -> None:
        now = time.monotonic()
        if latest := self._latest.get(choice):
            self._between_tokens.observe(now - latest)
        elif not self._latest:
            self.first_token_seconds = now - self._arrived
            self._metrics.first_token.of(self.model).observe(self.first_token_seconds)
        self._latest[choice] = now

    def retried(self) -> None:
        self.retries += 1
        self._metrics.retries.of(self.model).value += 1

    def retrieved(self, valid: int, wasted: int) -> None:
        self._metrics.beams.of(self.model, "valid").value += valid
        self._metrics.beams.of(self.model, "wasted").value += wasted

    def checked(self, outcome: str) -> None:
        self._metrics.structured_outputs.of(self.model, outcome).value += 1

    def stored(self, outcome: str) -> None:
        self._metrics.stored_responses.of(self.model, outcome).value += 1

    def used(self, prompt_tokens: int, completion_tokens: int) -> None:
        """Records the token counts, replacing those of an earlier attempt."""
        self.prompt_tokens, self.completion_tokens = prompt_tokens, completion_tokens

    def add_tokens(self, prompt_tokens: int, completion_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens

    def end(self, outcome: str) -> None:
        self._metrics.requests.of(self.model, self._route, outcome).value += 1
        self._metrics.key_requests.of(self.model, self._key_name, outcome).value += 1
        if self.model:
            by_key = partial(self._metrics.key_tokens.of, self.model, self._key_name)
            by_key("prompt").value += self.prompt_tokens
            by_key("completion").value += self.completion_tokens
            self._metrics.prompt_tokens.of(self.model).value += self.prompt_tokens
            self._metrics.completion_tokens.of(self.model).value += self.completion_tokens
        if outcome == "success":
            self._metrics.duration.of(self.model).observe(time.monotonic() - self._arrived)
