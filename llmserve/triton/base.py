"""What llmserve needs from a Triton, whether it is behind gRPC or in this process."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import Tensor


class ModelVersion(NamedTuple):
    name: str
    version: str = ""
    """Empty leaves the choice to Triton."""


class ModelState(NamedTuple):
    """A row of the repository's index. One that was never loaded has only a name."""

    name: str
    version: str
    state: str
    reason: str


class Response(NamedTuple):
    request_id: str
    outputs: dict[str, Tensor]
    error: str
    """Ends its request."""


Parameters = Mapping[str, bool | int | float | str]


class Call(NamedTuple):
    """A request that has exactly one response."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, int]
    """Each with the number of its top classes to give in its place, or 0. Without any, all."""
    parameters: Parameters
    request_id: str


class Result(NamedTuple):
    outputs: dict[str, Tensor]
    parameters: Parameters


class Stream(Protocol):
    """Any number of requests to one model. Their responses mingle."""

    def send(
        self, request_id: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] = ()
    ) -> None:
        """Asks for the named `outputs`, or else for all."""

    def finish_sending(self) -> None:
        """The stream then ends by itself, once its requests have."""

    def cancel(self) -> None:
        """Cancels every request on the stream."""

    def __aiter__(self) -> AsyncIterator[Response]: ...


class Triton(Protocol):
    """Whatever fails raises `TritonError`."""

    async def index(self) -> list[ModelState]: ...

    async def config(self, model: ModelVersion) -> ModelConfig: ...

    async def is_ready(self, model: ModelVersion) -> bool: ...

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        """With a `config` in place of its file. Versions that it leaves unchanged keep running."""

    async def unload(self, name: str) -> None:
        """With the steps that it loaded. Returns before it has gone: see `index`."""

    async def statistics(self, model: ModelVersion) -> dict[str, Any]: ...

    async def call(self, model: ModelVersion, call: Call) -> Result: ...

    def stream(self, model: ModelVersion) -> Stream: ...


async def infer(
    triton: Triton, model: ModelVersion, inputs: Mapping[str, Tensor], request_id: str = ""
) -> dict[str, Tensor]:
    """One request with one response. It takes a stream, as decoupled models refuse all else."""
    stream = triton.stream(model)
    stream.send(request_id, inputs)
    stream.finish_sending()
    try:
        responses = [response async for response in stream]
    finally:
        stream.cancel()
    if not responses or responses[0].error:
        raise TritonError(responses[0].error if responses else "the model sent no response")
    return responses[0].outputs


def is_dead_stub(error: str) -> bool:
    """Then every request that the model already had is lost, though Triton says nothing of them."""
    return "Stub process" in error and "is not healthy" in error
