"""Calls a Triton over gRPC."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.base import (
    CLOSE_SECONDS,
    ModelState,
    ModelVersion,
    Response,
    Result,
    TensorRequest,
)
from llmserve.triton.errors import (
    TritonError,
    TritonInvalidArgument,
    TritonRefused,
    TritonUnavailable,
)
from llmserve.triton.listing import read_index
from llmserve.triton.tensors import Tensor, Tensors, as_json, as_plain

_MAX_MESSAGE_BYTES = 2**31 - 1
_QUERY_SECONDS = 5
_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": _MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": _MAX_MESSAGE_BYTES,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.enable_http_proxy": 0,
}
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: TritonInvalidArgument,
    grpc.StatusCode.NOT_FOUND: TritonUnavailable,
    grpc.StatusCode.UNAVAILABLE: TritonUnavailable,
}
# gRPC reports each of these as UNAVAILABLE, as it does a Triton that is down.
_REFUSALS = {
    "protocol is restricted.*llmserve-key": "Triton refused the key: check --triton-api-key",
    "protocol is restricted": "Triton wants a header: check --triton-header",
    "CERTIFICATE_VERIFY_FAILED": "Triton's certificate is not trusted: check --triton-ca",
    "Hostname Verification|Peer name .* is not in": (
        "Triton's certificate is for another name: check --triton-url"
    ),
    "WRONG_VERSION_NUMBER": "Triton does not use TLS: drop --triton-tls and --triton-ca",
    "failed to connect.*(Socket closed|reset by peer|ALERT_CERTIFICATE|ALERT_UNKNOWN_CA)": (
        "Triton closed the connection: if it uses TLS, check --triton-ca and --triton-client-cert"
    ),
}
_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


@dataclass(frozen=True)
class Tls:
    """Holds keys and certificates in PEM. Without an `authority`, the system's are trusted."""

    authority: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    certificate: bytes | None = None
    server_name: str | None = None
    """Triton's certificate must have this name, which is needed if it is reached by address."""


class GrpcStream:
    def __init__(self, stub: Any, model: ModelVersion, metadata: Sequence[tuple[str, str]]) -> None:
        self._model = model
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._call = stub.ModelStreamInfer(self._requests(), metadata=metadata)

    def send(self, request_id: str, inputs: Tensors, outputs: Sequence[str] = ()) -> None:
        call = TensorRequest(inputs, dict.fromkeys(outputs, 0), {}, request_id)
        self._outbox.put_nowait(_request(self._model, call))

    def finish_sending(self) -> None:
        self._outbox.put_nowait(None)

    def cancel(self) -> None:
        self._call.cancel()

    async def __aiter__(self) -> AsyncIterator[Response]:
        with _translated_errors():
            while (message := await self._call.read()) is not grpc.aio.EOF:
                response = message.infer_response
                yield Response(response.id, _outputs(response), message.error_message)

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
        rows = (await read_index(lambda: self._call("RepositoryIndex"))).models
        return [ModelState(row.name, row.version, row.state, row.reason) for row in rows]

    async def config(self, model: ModelVersion) -> ModelConfig:
        return (await self._call("ModelConfig", **model._asdict())).config

    async def is_ready(self, model: ModelVersion) -> bool:
        return bool((await self._call("ModelReady", **model._asdict())).ready)

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        override = {"config": {"string_param": as_json(config)}} if config else {}
        await self._call("RepositoryModelLoad", None, model_name=name, parameters=override)

    async def unload(self, name: str) -> None:
        dependents = {"unload_dependents": {"bool_param": True}}
        await self._call("RepositoryModelUnload", None, model_name=name, parameters=dependents)

    async def statistics(self, model: ModelVersion) -> dict[str, Any]:
        return as_plain((await self._call("ModelStatistics", **model._asdict())).model_stats[0])

    async def call(self, model: ModelVersion, call: TensorRequest) -> Result:
        with _translated_errors():
            response = await self._stub.ModelInfer(_request(model, call), metadata=self._metadata)
        given = response.parameters.items()
        parameters = {name: value for name, choice in given for _, value in choice.ListFields()}
        return Result(_outputs(response), parameters)

    def stream(self, model: ModelVersion) -> GrpcStream:
        return GrpcStream(self._stub, model, self._metadata)

    async def aclose(self) -> None:
        await self._channel.close(CLOSE_SECONDS)

    async def _call(self, method: str, seconds: int | None = _QUERY_SECONDS, **fields: Any) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        with _translated_errors():
            call = getattr(self._stub, method)
            return await call(request, timeout=seconds, metadata=self._metadata)


def _request(model: ModelVersion, call: TensorRequest) -> Any:
    request = service_pb2.ModelInferRequest(
        model_name=model.name, model_version=model.version, id=call.request_id
    )
    for name, tensor in call.inputs.items():
        request.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(tensor.content)
    for name, classes in call.outputs.items():
        top = {"classification": {"int64_param": classes}} if classes else None
        request.outputs.add(name=name, parameters=top)
    for name, value in call.parameters.items():
        setattr(request.parameters[name], _PARAMETERS[type(value)], value)
    return request


def _outputs(response: Any) -> dict[str, Tensor]:
    contents = zip(response.outputs, response.raw_output_contents, strict=False)
    return {out.name: Tensor(out.datatype, tuple(out.shape), raw) for out, raw in contents}


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        message = " ".join(str(error.details()).split())
        for pattern, advice in _REFUSALS.items():
            if error.code() == grpc.StatusCode.UNAVAILABLE and re.search(pattern, message):
                raise TritonRefused(f"{advice} ({message})") from error
        raise _ERRORS.get(error.code(), TritonError)(message) from error
