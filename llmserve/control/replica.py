"""One Triton that serves models for this frontend, whether llmserve started it or not."""

from dataclasses import dataclass

from llmserve.metrics.sources import Source
from llmserve.triton.base import Triton


@dataclass(frozen=True)
class Replica:
    name: str
    """This is its address. Frontends route alike only if they all write it the same way."""
    triton: Triton
    metrics: Source | None = None
