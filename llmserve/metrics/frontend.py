"""The frontend's own metrics: requests as clients experience them.

Triton's counters cannot stand in for these. It counts a success at dispatch, counts aborts and
readiness pings as requests, and leaves generation out of its durations.
"""

import time

import prometheus_client
from prometheus_client import CollectorRegistry

from llmserve.metrics.tally import Counter, Histogram

_SHORT = (0.001, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
_LONG = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class FrontendMetrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(registry, f"llmserve_{name}", about, ["model", *labels])

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(registry, f"llmserve_{name}", about, ["model"], buckets)

        self.requests = counter("requests", "Requests, by how they ended.", "route", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that ran.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated for clients.")
        self.structured_outputs = counter(
            "structured_outputs", "Constrained outputs, by the result of verifying them.", "outcome"
        )
        self.first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _LONG
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "Between the tokens of one choice.", _SHORT
        )
        self.duration = histogram(
            "request_duration_seconds", "From a successful request's arrival to its end.", _LONG
        )

    def expose(self) -> str:
        return prometheus_client.generate_latest(self._registry).decode()


class RequestMeter:
    """Measures one request. Its model label is empty until the name is known to be ours."""

    def __init__(self, metrics: FrontendMetrics, route: str) -> None:
        self._metrics = metrics
        self._route = route
        self._model = ""
        self._arrived = time.monotonic()
        self._latest: dict[int, float] = {}

    def identify(self, model: str) -> None:
        self._model = model
        self._between_tokens = self._metrics.between_tokens.of(model)

    def token(self, choice: int) -> None:
        now = time.monotonic()
        if latest := self._latest.get(choice):
            self._between_tokens.observe(now - latest)
        elif not self._latest:
            self._metrics.first_token.of(self._model).observe(now - self._arrived)
        self._latest[choice] = now

    def checked(self, outcome: str) -> None:
        self._metrics.structured_outputs.of(self._model, outcome).value += 1

    def used(self, prompt_tokens: int, completion_tokens: int) -> None:
        self._metrics.prompt_tokens.of(self._model).value += prompt_tokens
        self._metrics.completion_tokens.of(self._model).value += completion_tokens

    def end(self, outcome: str) -> None:
        self._metrics.requests.of(self._model, self._route, outcome).value += 1
        if outcome == "success":
            self._metrics.duration.of(self._model).observe(time.monotonic() - self._arrived)
