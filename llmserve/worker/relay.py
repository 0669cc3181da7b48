"""The Triton backend: a relay between Triton's Python stub and an engine process.

This runs inside the stub, where only the standard library and numpy can be counted on, and where
the default text encoding is ASCII. It decides nothing: the engine says what to send, and on which
request.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from llmserve.worker import wire
from llmserve.worker.wire import Kind

_BACKEND_DIR = Path(__file__).parents[2]
_EXIT_SECONDS = 5

# The stock vLLM backend's tensors, as name: (type, length).
_STOCK_INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "stream": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    "return_finish_reason": ("TYPE_BOOL", 1),
    "return_cumulative_logprob": ("TYPE_BOOL", 1),
    "return_logprobs": ("TYPE_BOOL", 1),
    "return_num_input_tokens": ("TYPE_BOOL", 1),
    "return_num_output_tokens": ("TYPE_BOOL", 1),
}
_STOCK_OUTPUTS = {
    "text_output": ("TYPE_STRING", -1),
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
}
_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_FP32": np.float32, "TYPE_UINT32": np.uint32}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs = {wire.REQUEST_TENSOR: ("TYPE_UINT8", -1), **_STOCK_INPUTS}
        outputs = {wire.RESPONSE_TENSOR: ("TYPE_UINT8", -1), **_STOCK_OUTPUTS}
        declared = {
            tensor["name"] for side in ("input", "output") for tensor in config.as_dict()[side]
        }
        for name, (kind, length) in (inputs | outputs).items():
            tensor = {"name": name, "data_type": kind, "dims": [length]}
            if name in declared:
                continue
            if name in inputs:
                config.add_input(tensor | {"optional": True})
            else:
                config.add_output(tensor)
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        self._handles = itertools.count(1)
        self._senders: dict[int, Any] = {}
        self._lock = threading.Lock()  # Guards `_running` and writes to the socket.
        self._running = True

        self._socket, engine_end = socket.socketpair()
        with engine_end:
            self._engine = _start_engine(args, engine_end)
        messages = _read(self._socket)
        kind, _, reason = next(messages, (Kind.NOT_LOADED, 0, b""))
        if kind != Kind.LOADED:
            self._end_engine()
            died = f"the engine exited with status {self._engine.returncode} while loading"
            raise triton.TritonModelException(reason.decode("utf-8") or died)
        self._responder = threading.Thread(target=self._respond, args=(messages,), daemon=True)
        self._responder.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                kind, payload = _call_from(request)
            except UnicodeDecodeError:
                _fail(sender, "A text input is not valid UTF-8.")
                continue
            with self._lock:
                if not self._running:
                    _fail(sender, wire.ENGINE_STOPPED)
                    continue
                handle = next(self._handles)
                self._senders[handle] = sender
                self._write(kind, handle, payload)

    def finalize(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._responder.join()

    def _respond(self, messages: Iterator[wire.Message]) -> None:
        # The only thread to touch a registered sender: `is_cancelled` racing the same request's
        # final send crashes Triton.
        try:
            for kind, handle, payload in messages:
                if kind != Kind.POLL:
                    self._send(kind, handle, payload)
                elif self._senders[handle].is_cancelled():
                    with self._lock:
                        self._write(Kind.CANCELLED, handle)
        finally:
            with self._lock:
                self._running = False
            while self._senders:
                _fail(self._senders.popitem()[1], wire.ENGINE_STOPPED)
            self._end_engine()

    def _send(self, kind: Kind, handle: int, payload: bytes) -> None:
        if kind in (Kind.REPLY, Kind.STOCK_REPLY):
            self._senders[handle].send(_response(kind, payload))
        elif kind == Kind.ERROR:
            _fail(self._senders.pop(handle), payload.decode("utf-8"))
        else:
            response = None if kind == Kind.CLOSE else _response(kind, payload)
            self._senders.pop(handle).send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _write(self, kind: Kind, handle: int, payload: bytes = b"") -> None:
        # If the engine has gone, the responder is about to fail everything that it held.
        with contextlib.suppress(OSError):
            self._socket.sendall(wire.pack(kind, handle, payload))

    def _end_engine(self) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._engine.wait(_EXIT_SECONDS)
        # The whole group, politely at first: an engine that crashed leaves its workers behind.
        with contextlib.suppress(ProcessLookupError):
            for _ in range(20):
                os.killpg(self._engine.pid, signal.SIGTERM)
                time.sleep(0.1)
            os.killpg(self._engine.pid, signal.SIGKILL)
        self._engine.wait()


def _start_engine(args: dict[str, str], connection: socket.socket) -> "subprocess.Popen[bytes]":
    host = json.loads((_BACKEND_DIR / "host.json").read_bytes())
    declared = json.loads(args["model_config"]).get("parameters", {})
    parameters = host["default_parameters"] | {k: v["string_value"] for k, v in declared.items()}
    launch = wire.Launch(
        socket=connection.fileno(),
        model=args["model_name"],
        version=args["model_version"],
        instance=args["model_instance_name"],
        repository=args["model_repository"],
        parameters=parameters,
        sockets_dir=host["sockets_dir"],
        log_level=host["log_level"],
    )
    # Undo what was changed for the stub's sake. The engine's interpreter need not have llmserve.
    restored = {**os.environ, **host["environment"]}
    environment = {key: value for key, value in restored.items() if value is not None}
    search_path = [str(_BACKEND_DIR), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    python = parameters.get("engine_python") or host["python"]
    try:
        return subprocess.Popen(
            [_as_bytes(python), "-P", "-m", "llmserve.worker", json.dumps(launch._asdict())],
            env={key: _as_bytes(value) for key, value in environment.items()},
            cwd=_as_bytes(host["working_dir"]),
            pass_fds=[connection.fileno()],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,  # Triton's stderr is its log; its stdout is the operator's.
            start_new_session=True,
        )
    except OSError as error:
        message = f"cannot run the engine's Python {python}: {error.strerror}"
        raise triton.TritonModelException(message) from None


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _read(connection: socket.socket) -> Iterator[wire.Message]:
    unpacker = wire.Unpacker()
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 18):
            yield from unpacker.feed(data)


def _call_from(request: Any) -> tuple[Kind, bytes]:
    tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    if wire.REQUEST_TENSOR in tensors:
        return Kind.CALL, tensors[wire.REQUEST_TENSOR].tobytes()
    values = {name: tensor.item() for name, tensor in tensors.items()}
    values.setdefault("sampling_parameters", request.parameters())
    return Kind.STOCK_CALL, json.dumps(values, default=bytes.decode).encode()


def _response(kind: Kind, payload: bytes) -> Any:
    if kind in (Kind.REPLY, Kind.LAST_REPLY):
        arrays = {wire.RESPONSE_TENSOR: np.frombuffer(payload, np.uint8)}
    else:
        arrays = {
            name: np.array(
                [value.encode("utf-8") if isinstance(value, str) else value],
                _NUMPY_TYPES[_STOCK_OUTPUTS[name][0]],
            )
            for name, value in json.loads(payload).items()
        }
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in arrays.items()])


def _fail(sender: Any, message: str) -> None:
    response = triton.InferenceResponse(error=triton.TritonError(message))
    sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
