"""A Triton behind gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.base import ModelState, ModelVersion, Response
from llmserve.triton.errors import TritonError
from llmserve.triton.tensors import Tensor, as_json

_LARGEST_MESSAGE = 2**31 - 1
_QUERY_SECONDS = 5
_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": _LARGEST_MESSAGE,
    "grpc.max_receive_message_length": _LARGEST_MESSAGE,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.enable_http_proxy": 0,
}


@dataclass(frozen=True)
class Tls:
    """Each in PEM. Without an `authority`, the system's are trusted."""

    authority: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    certificate: bytes | None = None
    server_name: str | None = None
    """What its certificate must name, when it is reached by address."""


class GrpcStream:
    def __init__(self, stub: Any, model: ModelVersion, metadata: Sequence[tuple[str, str]]) -> None:
        self._model = model
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._call = stub.ModelStreamInfer(self._requests(), metadata=metadata)

    def send(
        self, request_id: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] = ()
    ) -> None:
        request = service_pb2.ModelInferRequest(
            model_name=self._model.name, model_version=self._model.version, id=request_id
        )
        for name, tensor in inputs.items():
            request.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
            request.raw_input_contents.append(tensor.content)
        for name in outputs:
            request.outputs.add(name=name)
        self._outbox.put_nowait(request)

    def finish_sending(self) -> None:
        self._outbox.put_nowait(None)

    def cancel(self) -> None:
        self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[Response]:
        with _translated_errors():
            while (message := await self._call.read()) is not grpc.aio.EOF:
                response = message.infer_response
                contents = zip(response.outputs, response.raw_output_contents, strict=False)
                outputs = {
                    output.name: Tensor(output.datatype, tuple(output.shape), content)
                    for output, content in contents
                }
                yield Response(response.id, outputs, message.error_message)

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self._outbox.get()) is not None:
            yield request


class TritonClient:
    def __init__(
        self, target: str, tls: Tls | None = None, restricted: Mapping[str, str] | None = None
    ) -> None:
        """`restricted` holds the keys and values of Triton's `--grpc-restricted-protocol`."""
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS.items())
        if tls:
            options += [("grpc.default_authority", tls.server_name)] * bool(tls.server_name)
            credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
            self._channel = grpc.aio.secure_channel(target, credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(target, options)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._metadata = tuple(
            (f"triton-grpc-protocol-{key.lower()}", value)
            for key, value in (restricted or {}).items()
        )

    async def is_live(self) -> bool:
        with contextlib.suppress(TritonError):
            return bool((await self._call("ServerLive")).live)
        return False

    async def index(self) -> list[ModelState]:
        rows = (await self._call("RepositoryIndex")).models
        return [ModelState(row.name, row.version, row.state, row.reason) for row in rows]

    async def config(self, model: ModelVersion) -> ModelConfig:
        return (await self._call("ModelConfig", **model._asdict())).config

    async def is_ready(self, model: ModelVersion) -> bool:
        return bool((await self._call("ModelReady", **model._asdict())).ready)

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        override = {"config": {"string_param": as_json(config)}} if config else {}
        await self._call("RepositoryModelLoad", seconds=None, model_name=name, parameters=override)

    async def unload(self, name: str) -> None:
        dependents = {"unload_dependents": {"bool_param": True}}
        await self._call(
            "RepositoryModelUnload", seconds=None, model_name=name, parameters=dependents
        )

    def stream(self, model: ModelVersion) -> GrpcStream:
        return GrpcStream(self._stub, model, self._metadata)

    async def aclose(self) -> None:
        await self._channel.close()

    async def _call(
        self, method: str, seconds: float | None = _QUERY_SECONDS, **fields: Any
    ) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        with _translated_errors():
            call = getattr(self._stub, method)
            return await call(request, timeout=seconds, metadata=self._metadata)


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise TritonError(" ".join(str(error.details()).split())) from error
