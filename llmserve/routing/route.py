"""Splits the requests for one name between a model's versions."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from llmserve.protocol.errors import ModelNotFound, ServingError, Unavailable
from llmserve.routing.pool import ReplicaPool


class ServedModel(Protocol):
    """Represents one version of a text or tensor model, on the replicas in its pool."""

    version: int
    pool: ReplicaPool[Any]


ModelT = TypeVar("ModelT", bound=ServedModel)


@dataclass(frozen=True)
class Route(Generic[ModelT]):
    family: str
    """This is the model's name in the repository, without any `@VERSION`."""
    versions: Mapping[int, Sequence[ModelT]]
    """A version has several models only if its replicas disagree about its tokenizer or card."""
    live: int
    candidate: int | None = None
    canary_weight: float = 0
    """The candidate gets this fraction of the requests."""

    @property
    def live_model(self) -> ModelT:
        return self.versions[self.live][0]

    @property
    def is_available(self) -> bool:
        return any(model.pool.is_available for model in self.versions[self.live])

    def pinned(self, version: int | str | None) -> "Route[ModelT]":
        """Returns a route to one version alone. None means the live version."""
        for number, models in self.versions.items():
            if str(number) == str(self.live if version is None else version):
                return Route(self.family, {number: models}, number)
        loaded = ", ".join(map(str, sorted(self.versions)))
        raise ModelNotFound(f"That version is not loaded. These are: {loaded}.")

    def pick(self) -> ModelT:
        is_canary = self.canary_weight and random.random() < self.canary_weight
        canary = self._available(self.candidate) if is_canary else None
        return canary or self._available(self.live) or self.live_model

    def fallback(self, failed: ModelT, error: ServingError) -> ModelT | None:
        """Returns a model that might do better with a failed request, if there is one."""
        if isinstance(error, Unavailable):  # The replica that failed has been ejected by now.
            return self._available(self.live) or self._available(self.candidate)
        return self._available(self.live) if failed.version != self.live else None

    async def is_ready(self) -> bool:
        models = (*self._models(self.live), *self._models(self.candidate))
        return any(await asyncio.gather(*(model.pool.is_ready() for model in models)))

    def _models(self, version: int | None) -> Sequence[ModelT]:
        return () if version is None else self.versions.get(version, ())

    def _available(self, version: int | None) -> ModelT | None:
        available = [model for model in self._models(version) if model.pool.is_available]
        return random.choice(available) if available else None
