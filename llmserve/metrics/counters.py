"""Implements counters and histograms that are cheap enough to update for every token.

Unlike prometheus-client's they take no lock, so only one event loop may update and collect them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Metric, values
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_Series = TypeVar("_Series")


class Count:
    def __init__(self) -> None:
        self.value = 0


class Buckets:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.sum += value


class _Family(Collector, Generic[_Series]):
    _series: defaultdict[tuple[str, ...], _Series]

    def of(self, *label_values: str) -> _Series:
        return self._series[label_values]


class Counter(_Family[Count]):
    def __init__(
        self, registry: CollectorRegistry, name: str, help_text: str, labels: Sequence[str]
    ) -> None:
        self._new_family = partial(CounterMetricFamily, name, help_text, labels=labels)
        self._series = defaultdict(Count)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        family = self._new_family()
        for labels, count in self._series.items():
            family.add_metric(labels, count.value)
        yield family


class Histogram(_Family[Buckets]):
    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        help_text: str,
        labels: Sequence[str],
        bounds: Sequence[float],
    ) -> None:
        self._new_family = partial(HistogramMetricFamily, name, help_text, labels=labels)
        self._bounds = tuple(map(float, bounds))
        self._series = defaultdict(partial(Buckets, self._bounds))
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        family = self._new_family()
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        for labels, buckets in self._series.items():
            counts = list(zip(names, accumulate(buckets.counts), strict=True))
            family.add_metric(labels, counts, buckets.sum)
        yield family


class _UnlockedValue(values.MutexValue):
    def inc(self, amount: float) -> None:
        self._value += amount

    def set(self, value: float, timestamp: float | None = None) -> None:
        self._value = value


def drop_locks() -> None:
    """Makes the metrics that prometheus-client creates from now on take no lock either."""
    if values.ValueClass is values.MutexValue:
        values.ValueClass = _UnlockedValue
