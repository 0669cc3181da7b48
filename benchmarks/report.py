"""Figures with their spread, and whether they meet their targets."""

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
    """The command that runs Triton's own frontend, if there is one."""
    vllm_python: Path | None
    plot: Path | None
    missed: list[str] = field(default_factory=list)

    def in_turns(self, trials: Mapping[_Key, Callable[[], float]]) -> dict[_Key, list[float]]:
        """Each round tries everything once, so that a slow minute slows all of them."""
        rounds = [[trial() for trial in trials.values()] for _ in range(self.rounds)]
        return {key: [each[at] for each in rounds] for at, key in enumerate(trials)}

    def show(
        self,
        what: str,
        samples: Sequence[float],
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """One row of a Markdown table: the median, the range, and the target."""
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


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def percentile(samples: Sequence[float], percent: int) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
