"""Counters and histograms that are cheap enough to update for every token.

Unlike prometheus-client's they take no lock, so only one event loop may update and collect them.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Metric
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
    def __init__(
        self, registry: CollectorRegistry, name: str, about: str, labels: Sequence[str]
    ) -> None:
        self._name, self._about, self._labels = name, about, labels
        self._series: dict[tuple[str, ...], _Series] = {}
        registry.register(self)

    def of(self, *values: str) -> _Series:
        return self._series.get(values) or self._series.setdefault(values, self._new())

    def _new(self) -> _Series:
        raise NotImplementedError


class Counter(_Family[Count]):
    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._about, labels=self._labels)
        for values, count in self._series.items():
            family.add_metric(values, count.value)
        yield family

    def _new(self) -> Count:
        return Count()


class Histogram(_Family[Buckets]):
    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        about: str,
        labels: Sequence[str],
        bounds: Sequence[float],
    ) -> None:
        self._bounds = tuple(map(float, bounds))
        super().__init__(registry, name, about, labels)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._about, labels=self._labels)
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        for values, buckets in self._series.items():
            counts = list(zip(names, accumulate(buckets.counts), strict=True))
            family.add_metric(values, counts, buckets.sum)
        yield family

    def _new(self) -> Buckets:
        return Buckets(self._bounds)
