"""Prints each figure with its range, and whether it meets its target."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

_Key = TypeVar("_Key")


@dataclass
class Bench:
    rounds: int
    stock: Sequence[str]
    """This command runs Triton's own frontend. If it is empty, that comparison is skipped."""
    vllm_python: Path | None
    plot: Path | None
    missed: list[str] = field(default_factory=list)

    def in_turns(self, trials: Mapping[_Key, Callable[[], float]]) -> dict[_Key, list[float]]:
        """Runs every trial once a round, so that a slow minute affects all of them alike."""
        rounds = [[trial() for trial in trials.values()] for _ in range(self.rounds)]
        return {key: [results[i] for results in rounds] for i, key in enumerate(trials)}

    def show(
        self,
        what: str,
        samples: Sequence[float],
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Prints one row of a Markdown table: the median, the range, and the target."""
        median, target = statistics.median(samples), ""
        figure = _number(median)
        if len(samples) > 1:
            figure += f" ({_number(min(samples))} to {_number(max(samples))})"
        if at_most is not None or at_least is not None:
            is_met = median <= at_most if at_most is not None else median >= (at_least or 0)
            target = f"≤ {at_most}" if at_most is not None else f"≥ {at_least}"
            target += "" if is_met else ", **missed**"
            self.missed += [] if is_met else [what]
        print(f"| {what} | {figure} | {target} |", flush=True)


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def percentile(samples: Sequence[float], percent: int) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
