"""Defines what llmserve needs from a Triton, whether it is behind gRPC or in this process."""

import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import Tensor, Tensors

CLOSE_SECONDS = 1
"""Triton gets this long to end a stream by itself. If one is cancelled just as its request ends,
Triton may crash, or keep the request and so never finish unloading the model."""
# Triton wraps this around a backend's own words.
_WRAPPING = re.compile(
    r"^.*?TritonModelException: | At: /.*$|^load failed for .*? is at \w+ state: "
)


class ModelVersion(NamedTuple):
    name: str
    version: str = ""
    """An empty version leaves the choice to Triton."""


class ModelState(NamedTuple):
    """Holds a row of the repository's index. A model that was never loaded has only a name."""

    name: str
    version: str
    state: str
    reason: str


class Response(NamedTuple):
    request_id: str
    outputs: dict[str, Tensor]
    error: str
    """An error ends its request."""


Parameters = Mapping[str, bool | int | float | str]


class TensorRequest(NamedTuple):
    """Describes a request that has exactly one response."""

    inputs: Tensors
    outputs: Mapping[str, int]
    """This maps each output to its `classification` count, or to 0. If empty, all are returned."""
    parameters: Parameters
    request_id: str


class Result(NamedTuple):
    outputs: dict[str, Tensor]
    parameters: Parameters


class Stream(Protocol):
    """Carries any number of requests to one model. Their responses are interleaved."""

    def send(self, request_id: str, inputs: Tensors, outputs: Sequence[str] = ()) -> None:
        """Asks for the named `outputs`, or else for all."""

    def finish_sending(self) -> None:
        """The stream then ends by itself, once its requests have."""

    def cancel(self) -> None:
        """Cancels every request on the stream."""

    def __aiter__(self) -> AsyncIterator[Response]: ...


class Triton(Protocol):
    """A method that fails raises `TritonError`."""

    async def index(self) -> list[ModelState]: ...

    async def config(self, model: ModelVersion) -> ModelConfig: ...

    async def is_ready(self, model: ModelVersion) -> bool: ...

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        """Loads a model. `config` overrides its file, and unchanged versions keep running."""

    async def unload(self, name: str) -> None:
        """Starts to unload a model and its dependents. `index` shows when they have gone."""

    async def statistics(self, model: ModelVersion) -> dict[str, Any]: ...

    async def call(self, model: ModelVersion, call: TensorRequest) -> Result: ...

    def stream(self, model: ModelVersion) -> Stream: ...


async def infer(
    triton: Triton, model: ModelVersion, inputs: Tensors, request_id: str = ""
) -> dict[str, Tensor]:
    """Returns the one response to a request. It uses a stream, as decoupled models require."""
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


def load_failures(index: Collection[ModelState]) -> dict[str, str]:
    """Returns the reason for each model that has no version loaded, unless it was unloaded."""
    fine = {row.name for row in index if row.state == "READY" or row.reason == "unloaded"}
    return {
        row.name: unwrap_reason(row.reason)
        for row in index
        if row.state == "UNAVAILABLE" and row.reason and row.name not in fine
    }


def unwrap_reason(reason: str) -> str:
    return _WRAPPING.sub("", " ".join(reason.split()))


def is_dead_stub(error: str) -> bool:
    """Says whether the model's stub has died. Triton never answers the requests that it held."""
    return "Stub process" in error and "is not healthy" in error
