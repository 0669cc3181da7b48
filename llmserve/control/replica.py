"""One Triton, ours or not."""

from dataclasses import dataclass

from llmserve.metrics.sources import Source
from llmserve.triton.base import Triton


@dataclass(frozen=True)
class Replica:
    name: str
    """Its address, which every frontend must spell alike for them to route alike."""
    triton: Triton
    metrics: Source | None = None
