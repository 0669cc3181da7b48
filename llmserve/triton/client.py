"""Triton's gRPC API, as far as llmserve needs it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from llmserve.triton.errors import TritonError

_LARGEST_MESSAGE = 2**31 - 1
_PROBE_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Response:
    request_id: str
    outputs: dict[str, bytes]
    error: str


class InferStream:
    """One `ModelStreamInfer` call. Any number of requests share it, and their responses mingle."""

    def __init__(self, stub: Any, model: str) -> None:
        self._model = model
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._call = stub.ModelStreamInfer(self._requests())

    def send(self, request_id: str, inputs: Mapping[str, bytes]) -> None:
        """Each input is a one-dimensional UINT8 tensor."""
        request = service_pb2.ModelInferRequest(model_name=self._model, id=request_id)
        for name, content in inputs.items():
            request.inputs.add(name=name, datatype="UINT8", shape=[len(content)])
            request.raw_input_contents.append(content)
        self._outbox.put_nowait(request)

    def finish_sending(self) -> None:
        """The stream then ends by itself, once its requests have."""
        self._outbox.put_nowait(None)

    def cancel(self) -> None:
        """Cancels every request on the stream."""
        self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[Response]:
        with _translated_errors():
            while (message := await self._call.read()) is not grpc.aio.EOF:
                response = message.infer_response
                names = (output.name for output in response.outputs)
                outputs = dict(zip(names, response.raw_output_contents, strict=True))
                yield Response(response.id, outputs, message.error_message)

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self._outbox.get()) is not None:
            yield request


class TritonClient:
    def __init__(self, target: str) -> None:
        options = {
            "grpc.max_send_message_length": _LARGEST_MESSAGE,
            "grpc.max_receive_message_length": _LARGEST_MESSAGE,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 500,
            "grpc.enable_http_proxy": 0,
        }
        self._channel = grpc.aio.insecure_channel(target, list(options.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def is_live(self) -> bool:
        try:
            answer = await self._stub.ServerLive(
                service_pb2.ServerLiveRequest(), timeout=_PROBE_SECONDS
            )
        except grpc.RpcError:
            return False
        return bool(answer.live)

    async def load(self, model: str) -> None:
        with _translated_errors():
            request = service_pb2.RepositoryModelLoadRequest(model_name=model)
            await self._stub.RepositoryModelLoad(request)

    async def unload(self, model: str) -> None:
        """Returns before the model has gone: see `states`."""
        with _translated_errors():
            request = service_pb2.RepositoryModelUnloadRequest(model_name=model)
            await self._stub.RepositoryModelUnload(request)

    async def states(self) -> dict[str, str]:
        """Every model in the repository, with a state such as `READY` or `UNAVAILABLE`."""
        with _translated_errors():
            index = await self._stub.RepositoryIndex(service_pb2.RepositoryIndexRequest())
        return {model.name: model.state for model in index.models}

    async def input_names(self, model: str) -> set[str]:
        with _translated_errors():
            metadata = await self._stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=model))
        return {tensor.name for tensor in metadata.inputs}

    def stream(self, model: str) -> InferStream:
        return InferStream(self._stub, model)

    async def infer(self, model: str, inputs: Mapping[str, bytes]) -> dict[str, bytes]:
        """One request with one response. It takes a stream, as decoupled models refuse all else."""
        stream = self.stream(model)
        stream.send("", inputs)
        stream.finish_sending()
        try:
            responses = [response async for response in stream]
        finally:
            stream.cancel()
        if not responses or responses[0].error:
            raise TritonError(responses[0].error if responses else "the model sent no response")
        return responses[0].outputs

    async def aclose(self) -> None:
        await self._channel.close()


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise TritonError(" ".join(str(error.details()).split())) from error
