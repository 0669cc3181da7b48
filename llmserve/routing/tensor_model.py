"""Presents one version of a model to KServe's clients. Text models have one for metadata."""

import asyncio
from collections.abc import Callable
from typing import Any

from llmserve.backends.tensors import TensorBackend
from llmserve.protocol.errors import Unavailable
from llmserve.routing.affinity import rendezvous_weight
from llmserve.routing.pool import Member, ReplicaPool
from llmserve.triton.base import Result as Result
from llmserve.triton.base import TensorRequest as TensorRequest
from llmserve.triton.declared import DATATYPES as DATATYPES
from llmserve.triton.tensors import Tensor as Tensor


class TensorModel:
    def __init__(self, family: str, version: int) -> None:
        self.version = version
        self.pool = ReplicaPool[TensorBackend](f"{family}, version {version}, on KServe")

    @property
    def any_backend(self) -> TensorBackend:
        return self.pool.candidates()[0].backend

    async def statistics(self) -> list[dict[str, Any]]:
        """Returns a row for each replica."""
        return await asyncio.gather(*(m.backend.statistics() for m in self.pool.candidates()))

    async def call(self, call: TensorRequest, on_retry: Callable[[], None]) -> Result:
        """Calls the least busy replica, and then the others if that one is unavailable."""
        members = self.pool.candidates()
        if sequence := call.parameters.get("sequence_id"):  # Its state is on one replica.
            key = str(sequence).encode()
            members = [max(members, key=lambda member: rendezvous_weight(key, member.replica))]
        *others, last = sorted(members, key=lambda m: (m.active_requests, m.total_requests))
        for member in others:
            try:
                return await self._call_on(member, call)
            except Unavailable:
                on_retry()
        return await self._call_on(last, call)

    async def _call_on(self, member: Member[TensorBackend], call: TensorRequest) -> Result:
        member.backend.check(call)
        self.pool.count_request(member)
        try:
            return await member.backend.call(call)
        finally:
            member.active_requests -= 1
