"""Checks the metrics, and checks cancelling, whose effect a client can see only in them."""

import time
from collections.abc import Callable

from llmserve.check.model import Model
from llmserve.check.outcomes import Failed, NotApplicable
from llmserve.check.server import ErrorReply, Server
from llmserve.metrics.exposition import parse

_REQUESTS = "llmserve_requests_total"
_GENERATED = "vllm:generation_tokens_total"
_RUNNING = "llmserve_requests_running"
_STORY = "Tell a very long story."
_CANCELLED_TOKENS = 4096
_UNSEEN = "The server saw the client leave. Its metrics cannot show the engine stop."
_PROBES, _PROBE_TOKENS = 3, 8
_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 15


class _Scrape:
    def __init__(self, server: Server) -> None:
        try:
            families = parse(server.get("/metrics").decode())
        except ValueError as error:
            raise Failed(f"/metrics is not in Prometheus's format: {error}") from error
        except ErrorReply as error:
            if error.status in (401, 403):
                raise NotApplicable("This key may not read /metrics.") from error
            raise
        self._samples = [
            (series.name, dict(series.labels), _value(series.name, line))
            for family in families
            for series, line in family.lines.items()
        ]

    def total(self, name: str, **labels: str) -> float:
        return sum(value for own, value in self.series(name) if labels.items() <= own.items())

    def series(self, name: str) -> list[tuple[dict[str, str], float]]:
        return [(labels, value) for own, labels, value in self._samples if own == name]

    def increase(self, earlier: "_Scrape", name: str, **labels: str) -> float:
        return self.total(name, **labels) - earlier.total(name, **labels)


def _value(name: str, line: str) -> float:
    """Returns a sample's value, which follows any labels and precedes any timestamp."""
    return float(line.removeprefix(name).rpartition("}")[2].split()[0])


def check_metrics(model: Model) -> str:
    before = _Scrape(model.server)
    tokens = model.run_prompt("Hello.")

    def is_counted(now: _Scrape) -> bool:
        has_request = now.increase(before, _REQUESTS, outcome="success") >= 1
        return has_request and now.increase(before, "llmserve_prompt_tokens_total") >= tokens

    if not (after := _wait_for(model.server, is_counted)):
        raise Failed("A request and its tokens were not counted in /metrics.")
    for labels, is_up in after.series("llmserve_metrics_source_up"):
        if not is_up:
            raise Failed(f"The server cannot read the metrics of '{labels.get('source')}'.")
    engines = "the engines' too" if after.series(_GENERATED) else "but none from an engine"
    return f"A request was counted. There are the frontend's metrics, {engines}."


def check_cancelling(model: Model) -> str:
    server, limit = model.server, min(_CANCELLED_TOKENS, model.context_length // 2)
    try:
        before = _Scrape(server)
    except Failed as error:  # The check of the metrics reports that.
        raise NotApplicable("Without /metrics, a client cannot see the effect.") from error
    with model.start(_STORY, max_tokens=limit, ignore_eos=True) as chunks:
        if not any(chunk.has_text for chunk in chunks):
            raise Failed("The stream ended with no text, though 'ignore_eos' is set.")

    def has_left(now: _Scrape) -> bool:
        return now.increase(before, _REQUESTS, outcome="disconnected") >= 1

    if not _wait_for(server, has_left):
        if limit < _CANCELLED_TOKENS // 4:
            raise NotApplicable(f"A reply of {limit} tokens may have ended before the client left.")
        raise Failed("The server did not see the client leave. A proxy may buffer the stream.")

    # An engine advances all of its requests together, however slow it is. So if the first one is
    # still there, a second is counted as about twice its own tokens. Gauges may be stale.
    for probes in range(1, _PROBES + 1):
        time.sleep(_POLL_SECONDS)
        start = _Scrape(server)
        model.generate(_STORY, max_tokens=_PROBE_TOKENS, ignore_eos=True)
        end = _Scrape(server)
        has_others = end.increase(before, _REQUESTS) > 1 + probes or end.total(_RUNNING)
        if has_others or not end.series(_GENERATED):
            return _UNSEEN
        generated = start.increase(before, _GENERATED)
        if (with_probe := end.increase(start, _GENERATED)) < _PROBE_TOKENS:
            return _UNSEEN  # The counter is stale, or is another model's.
        if generated < limit and with_probe < 1.5 * _PROBE_TOKENS:
            return f"The engine stopped within {generated:.0f} of {limit:,} tokens."
    raise Failed("The engine went on generating after the client had left.")


def _wait_for(server: Server, condition: Callable[[_Scrape], bool]) -> _Scrape | None:
    """Returns the first scrape that meets the condition, or None if none does in time."""
    deadline = time.monotonic() + min(server.timeout, _SETTLE_SECONDS)
    while not condition(scrape := _Scrape(server)):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return scrape
