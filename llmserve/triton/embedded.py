"""Runs a Triton in this process, through NVIDIA's `tritonserver` package."""

import asyncio
import contextlib
import ctypes
import importlib
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from llmserve.triton.base import ModelState, ModelVersion, Response, Result, TensorRequest
from llmserve.triton.errors import TritonError, TritonInvalidArgument, TritonUnavailable
from llmserve.triton.installation import Installation
from llmserve.triton.launch import LOAD_THREADS, Launch, Ports
from llmserve.triton.listing import read_index
from llmserve.triton.reaper import remove_shared_memory
from llmserve.triton.tensors import Tensor, Tensors, as_json


class EmbeddedStream:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._responses: asyncio.Queue[Response | None] = asyncio.Queue()
        self._running: dict[asyncio.Task[None], Any] = {}
        self._sending = True

    def send(self, request_id: str, inputs: Tensors, outputs: Sequence[str] = ()) -> None:
        """Ignores `outputs`, because the bindings always return all of them."""
        arrays = {name: tensor.array() for name, tensor in inputs.items()}
        try:
            with _translated_errors():
                responses = self._model.async_infer(
                    inputs=arrays, request_id=request_id, raise_on_error=False
                )
        except TritonError as error:
            self._responses.put_nowait(Response(request_id, {}, str(error)))
            return
        task = asyncio.create_task(self._forward(request_id, responses, arrays))
        self._running[task] = responses
        task.add_done_callback(self._forget)

    def finish_sending(self) -> None:
        self._sending = False
        if not self._running:
            self._responses.put_nowait(None)

    def cancel(self) -> None:
        for responses in self._running.values():
            responses.cancel()

    async def __aiter__(self) -> AsyncIterator[Response]:
        while (response := await self._responses.get()) is not None:
            yield response

    async def _forward(self, request_id: str, responses: Any, _inputs: object) -> None:
        """Runs to the end even when cancelled: Triton borrows the inputs' memory until then."""
        async for response in responses:
            if response.error:
                self._responses.put_nowait(Response(request_id, {}, str(response.error.args[0])))
            elif response.outputs:
                outputs = {name: _copied(tensor) for name, tensor in response.outputs.items()}
                self._responses.put_nowait(Response(request_id, outputs, ""))

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not self._sending:
            self.finish_sending()


class EmbeddedTriton:
    def __init__(self, server: Any) -> None:
        self._server = server
        # Slow loads would use up the event loop's own threads, which every request needs.
        self._loaders = ThreadPoolExecutor(LOAD_THREADS)

    async def index(self) -> list[ModelState]:
        models = (await read_index(lambda: asyncio.to_thread(self._models))).values()
        return [
            ModelState(m.name, str(m.version) if m.state else "", m.state or "", m.reason or "")
            for m in models
        ]

    def _models(self) -> Any:
        with _translated_errors():
            return self._server.models()

    async def config(self, model: ModelVersion) -> ModelConfig:
        with _translated_errors():
            config = self._model(model).config()
        return json_format.ParseDict(config, ModelConfig(), ignore_unknown_fields=True)

    async def is_ready(self, model: ModelVersion) -> bool:
        with _translated_errors():
            return bool(self._model(model).ready())

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        override = {"config": as_json(config)} if config else None
        with _translated_errors():
            await asyncio.wrap_future(self._loaders.submit(self._server.load, name, override))

    async def unload(self, name: str) -> None:
        with _translated_errors():
            unloading = self._loaders.submit(self._server.unload, name, unload_dependents=True)
            await asyncio.wrap_future(unloading)

    async def statistics(self, model: ModelVersion) -> dict[str, Any]:
        with _translated_errors():
            return dict(self._model(model).statistics()["model_stats"][0])

    async def call(self, model: ModelVersion, call: TensorRequest) -> Result:
        if any(call.outputs.values()):
            raise TritonInvalidArgument("'classification' is not supported with --in-process")
        # The call must outlive a caller that gives up, as Triton borrows the inputs' memory.
        return await asyncio.shield(_call(self._model(model), call))

    def stream(self, model: ModelVersion) -> EmbeddedStream:
        return EmbeddedStream(self._model(model))

    async def metrics(self) -> str:
        return str(await asyncio.to_thread(self._server.metrics))

    def _model(self, model: ModelVersion) -> Any:
        return self._server.model(model.name, int(model.version or -1))


async def _call(model: Any, call: TensorRequest) -> Result:
    arrays = {name: tensor.array() for name, tensor in call.inputs.items()}
    custom = dict(call.parameters)
    # Triton's own frontends take these out of the parameters too.
    starts, ends = (bool(custom.pop(name, False)) for name in ("sequence_start", "sequence_end"))
    scheduling = {
        "correlation_id": custom.pop("sequence_id", None),
        "flags": starts | ends << 1,
        **{name: custom.pop(name, 0) for name in ("priority", "timeout")},
    }
    with _translated_errors():
        responses = model.async_infer(
            inputs=arrays, request_id=call.request_id, parameters=custom, **scheduling
        )
        first, *_ = [response async for response in responses]
    requested = call.outputs or first.outputs
    outputs = {name: _copied(tensor) for name, tensor in first.outputs.items() if name in requested}
    return Result(outputs, first.parameters)


def require_bindings(*, frontends: bool) -> None:
    for package in ("tritonserver", "tritonfrontend")[: 1 + frontends]:
        try:
            importlib.import_module(f"{package}._c")  # The package itself hides this failure.
        except ImportError as error:
            raise TritonError(
                f"--in-process needs NVIDIA's '{package}' package ({error}): in NVIDIA's image,"
                f" pip install --no-deps /opt/tritonserver/python/{package}-*.whl"
            ) from error


@contextlib.asynccontextmanager
async def embed(installation: Installation, launch: Launch) -> AsyncIterator[EmbeddedTriton]:
    import tritonserver

    if launch.needs_mpi:
        raise TritonError("an engine spans several GPUs, so it cannot run with --in-process")
    os.environ.update({**installation.environment, **launch.environment})  # Stubs inherit these.
    modes = tritonserver.ModelControlMode
    server = tritonserver.Server(
        model_repository=str(launch.repository),
        model_control_mode=modes.EXPLICIT if launch.explicit_control else modes.NONE,
        exit_on_error=False,
        model_load_thread_count=launch.load_threads,
        backend_directory=str(launch.backends_dir),
        backend_configuration=launch.backend_settings(),
        log_info=launch.show_log,
        log_verbose=launch.verbosity,
        exit_timeout=2,
    )
    with _translated_errors():
        await asyncio.to_thread(server.start)
    try:
        # These stop first: a request to one that outlives the server crashes the process.
        with _kserve_frontends(server, launch.ports):
            yield EmbeddedTriton(server)
    finally:
        with contextlib.suppress(tritonserver.TritonError):  # A model outstayed `exit_timeout`.
            await asyncio.to_thread(server.stop)
        remove_shared_memory(launch.shm_prefix)


@contextlib.contextmanager
def _kserve_frontends(server: Any, ports: Ports | None) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        if ports:
            from tritonfrontend import KServeGrpc, KServeHttp

            for kind, port in ((KServeGrpc, ports.grpc), (KServeHttp, ports.http)):
                frontend = kind(server, kind.Options(address=ports.host, port=port))
                with _translated_errors():
                    frontend.start()
                running.callback(frontend.stop)
        yield


def _copied(tensor: Any) -> Tensor:
    if tensor.memory_type.name == "GPU":
        tensor = tensor.to_host()
    content = ctypes.string_at(tensor.data_ptr, tensor.size) if tensor.size else b""
    return Tensor(tensor.data_type.name, tuple(map(int, tensor.shape)), content)


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    import tritonserver

    try:
        yield
    except tritonserver.TritonError as error:
        kinds = {
            tritonserver.InvalidArgumentError: TritonInvalidArgument,
            tritonserver.NotFoundError: TritonUnavailable,
            tritonserver.UnavailableError: TritonUnavailable,
        }
        raise kinds.get(type(error), TritonError)(" ".join(str(error.args[0]).split())) from error
