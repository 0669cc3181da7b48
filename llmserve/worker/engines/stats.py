"""Reports vLLM's main metrics for the other engines, so that one dashboard serves them all."""

import time
from collections.abc import Callable

from prometheus_client import REGISTRY, Gauge

from llmserve.metrics.counters import Buckets, Count, Counter, Histogram
from llmserve.protocol.delta import Cancel, Delta, Emit
from llmserve.protocol.tasks import Task
from llmserve.worker.engines.base import Engine, adapter_store_of

# These are vLLM's own bounds, so that histograms from different engines can be summed.
_FIRST_TOKEN = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_BETWEEN_TOKENS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_WHOLE_REQUEST = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)


class Measured:
    """Wraps an engine to measure it. A request counts as waiting until its first token."""

    def __init__(self, engine: Engine, cache_usage: Callable[[], float] | None = None) -> None:
        self.card = engine.card
        self.adapter_store = adapter_store_of(engine)
        self._engine = engine
        labels = {"model_name": self.card.names[0], "engine": "0"}
        sizes = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        lengths = [size for size in sizes if size <= self.card.context_length]

        def gauge(name: str, help_text: str) -> Gauge:
            return Gauge(f"vllm:{name}", help_text, labels).labels(**labels)

        def counter(name: str, help_text: str) -> Count:
            return Counter(REGISTRY, f"vllm:{name}", help_text, [*labels]).of(*labels.values())

        def histogram(name: str, help_text: str, *bounds: float) -> Buckets:
            family = Histogram(REGISTRY, f"vllm:{name}", help_text, [*labels], bounds)
            return family.of(*labels.values())

        self._running = gauge("num_requests_running", "Requests that are being decoded.")
        self._waiting = gauge("num_requests_waiting", "Requests that have no token yet.")
        if cache_usage:
            usage = gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.")
            usage.set_function(cache_usage)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self._new_tokens = counter("generation_tokens", "Tokens generated.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens sought in the cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._first_token = histogram(
            "time_to_first_token_seconds", "Time to a request's first token.", *_FIRST_TOKEN
        )
        self._between_tokens = histogram(
            "inter_token_latency_seconds", "Time between a request's tokens.", *_BETWEEN_TOKENS
        )
        self._whole_request = histogram(
            "e2e_request_latency_seconds", "Time to a request's last token.", *_WHOLE_REQUEST
        )
        self._prompt_length = histogram("request_prompt_tokens", "Tokens per prompt.", *lengths)
        self._reply_length = histogram("request_generation_tokens", "Tokens per reply.", *lengths)
        help_text = "Requests that have ended, by reason."
        ends = Counter(REGISTRY, "vllm:request_success", help_text, [*labels, "finished_reason"])
        reasons = ("stop", "length", "abort", "error")
        self._finished = {reason: ends.of(*labels.values(), reason) for reason in reasons}

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    def start(self, task: Task, emit: Emit) -> Cancel:
        arrived = latest = time.monotonic()
        prompt_tokens, tokens, ended = len(task.prompt), 0, False
        self._waiting.inc()

        def end(reason: str) -> None:
            nonlocal ended
            ended = True
            (self._running if tokens else self._waiting).dec()
            self._finished[reason].value += 1
            self._whole_request.observe(time.monotonic() - arrived)
            self._prompt_length.observe(prompt_tokens)
            self._reply_length.observe(tokens)

        def measure(delta: Delta) -> None:
            nonlocal latest, tokens, prompt_tokens
            if delta.prefill:
                prompt_tokens = delta.prefill.tokens
                if delta.prefill.cached_tokens is not None:
                    self._cache_queries.value += prompt_tokens
                    self._cache_hits.value += delta.prefill.cached_tokens
            if not tokens and (delta.tokens or delta.finish):
                self._prompt_tokens.value += prompt_tokens
            if delta.tokens:
                now = time.monotonic()
                if tokens:
                    self._between_tokens.observe(now - latest)
                else:
                    self._first_token.observe(now - arrived)
                    self._waiting.dec()
                    self._running.inc()
                latest = now
                tokens += len(delta.tokens)
                self._new_tokens.value += len(delta.tokens)
            if delta.is_last:
                end(delta.finish or "error")
            emit(delta)

        stop = self._engine.start(task, measure)

        def cancel() -> None:
            stop()
            if not ended:
                end("abort")

        return cancel

    def close(self) -> None:
        self._engine.close()
