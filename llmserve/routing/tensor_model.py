"""Every model that Triton has loaded, by its family's name, and which replica a call goes to."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llmserve.backends.tensors import TensorBackend
from llmserve.protocol.errors import ModelNotFound, ServingError, Unavailable
from llmserve.routing.affinity import attraction
from llmserve.triton.base import Call as Call
from llmserve.triton.base import Result as Result
from llmserve.triton.declared import DATATYPES as DATATYPES
from llmserve.triton.tensors import Tensor as Tensor


class TensorModel(NamedTuple):
    """Of one family."""

    versions: Mapping[int, Sequence[TensorBackend]]
    live: int
    candidate: int | None = None
    share: float = 0

    def of(self, version: str | None) -> Sequence[TensorBackend]:
        numbers = {None: self.live} | {str(number): number for number in self.versions}
        if version not in numbers:
            loaded = ", ".join(map(str, sorted(self.versions)))
            raise ModelNotFound(f"That version is not loaded. These are: {loaded}.")
        return self.versions[numbers[version]]

    @property
    def is_tensor_model(self) -> bool:
        live = self.versions[self.live][0]
        return live.is_worth_serving and not live.is_text

    async def is_ready(self, version: str | None = None) -> bool:
        return any(await asyncio.gather(*(each.is_ready() for each in self.of(version))))

    async def statistics(self, version: str | None) -> list[dict[str, Any]]:
        """A row for each version on each replica."""
        everywhere = [each for _, hosts in sorted(self.versions.items()) for each in hosts]
        chosen = self.of(version) if version else everywhere
        return await asyncio.gather(*(each.statistics() for each in chosen))

    async def call(
        self, version: str | None, call: Call, on_retry: Callable[[], None]
    ) -> tuple[int, Result]:
        """With the version that answered."""
        hosts = self.of(version)
        if sequence := call.parameters.get("sequence_id"):  # Its state is on one replica.
            host = max(hosts, key=lambda h: attraction(str(sequence).encode(), h.replica.name))
            return host.version, await host.call(call)
        is_trial = not version and random.random() < self.share
        if not (is_trial and (trials := self.versions.get(self.candidate or self.live))):
            return await _call_any(hosts, call, on_retry)
        try:
            return await _call_any(trials, call, on_retry)
        except ServingError:
            on_retry()
            answer = await _call_any(hosts, call, on_retry)
            trials[0].failed += 1  # Only now is it clear that the fault was not the request's.
            return answer


async def _call_any(
    hosts: Sequence[TensorBackend], call: Call, on_retry: Callable[[], None]
) -> tuple[int, Result]:
    *others, last = sorted(hosts, key=lambda host: (host.load, host.started))
    for host in others:
        try:
            return host.version, await host.call(call)
        except Unavailable:
            on_retry()
    return last.version, await last.call(call)
