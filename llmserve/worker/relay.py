"""Implements the Triton backend, which relays between Triton's Python stub and an engine process.

This runs inside the stub, where only the standard library and numpy can be counted on, and where
the default text encoding is ASCII. The engine says what to send, and on which request. The relay
itself only converts the stock backend's tensors, and restarts an engine that dies.
"""

import contextlib
import itertools
import json
import threading
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from llmserve.backoff import Backoff
from llmserve.logs import announce
from llmserve.protocol.errors import ENGINE_STOPPED
from llmserve.worker import wire
from llmserve.worker.link import EngineLink, EngineNotLoaded
from llmserve.worker.wire import Kind

# These are the stock vLLM backend's tensors, each with its type and length.
_STOCK_OUTPUTS = {
    "text_output": ("TYPE_STRING", -1),
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
}
_STOCK_INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "stream": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    **{f"return_{name}": ("TYPE_BOOL", 1) for name in _STOCK_OUTPUTS if name != "text_output"},
}
_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_FP32": np.float32, "TYPE_UINT32": np.uint32}
_PULSE_SECONDS = 0.25


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs = {wire.REQUEST_TENSOR: ("TYPE_UINT8", -1), **_STOCK_INPUTS}
        outputs = {wire.RESPONSE_TENSOR: ("TYPE_UINT8", -1), **_STOCK_OUTPUTS}
        given = config.as_dict()
        declared = {tensor["name"] for tensor in (*given["input"], *given["output"])}
        for name, (kind, length) in (inputs | outputs).items():
            if name not in declared:
                tensor = {"name": name, "data_type": kind, "dims": [length]}
                if name in inputs:
                    config.add_input(tensor | {"optional": True})
                else:
                    config.add_output(tensor)
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        self._args = args
        self._handles = itertools.count(1)
        self._senders: dict[int, Any] = {}
        self._lock = threading.Lock()  # It protects `_running` and writes to the engine.
        self._unloading = threading.Event()
        try:
            self._engine = EngineLink(args)
            self._engine.wait_until_loaded()
        except EngineNotLoaded as error:
            raise triton.TritonModelException(str(error)) from None
        self._running = True
        self._responder = threading.Thread(target=self._keep_responding, daemon=True)
        self._responder.start()
        threading.Thread(target=self._keep_pulsing, daemon=True).start()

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
                    _fail(sender, ENGINE_STOPPED)
                    continue
                handle = next(self._handles)
                self._senders[handle] = sender
                self._engine.write(kind, handle, payload)

    def finalize(self) -> None:
        self._unloading.set()
        while self._responder.is_alive():  # It may be starting another engine just now.
            self._engine.disconnect()
            self._responder.join(0.1)

    def _keep_pulsing(self) -> None:
        """Shows that Python still runs here. Triton's own health check does not need it to."""
        file = self._engine.pulse_file
        while not self._unloading.wait(_PULSE_SECONDS):
            with contextlib.suppress(OSError):
                file.touch()
        file.unlink(missing_ok=True)

    def _keep_responding(self) -> None:
        backoff = Backoff()
        self._respond()
        reason = "the engine has stopped"
        while not self._unloading.is_set():
            seconds = backoff.after_failure()
            announce(f"{self._args['model_name']}: {reason}; restarting it in {seconds:g} s")
            if self._unloading.wait(seconds):
                return
            try:
                self._engine = EngineLink(self._args)
                self._engine.wait_until_loaded()
            except EngineNotLoaded as error:
                reason = str(error)
            else:
                backoff.recovered()
                self._running, reason = True, "the engine has stopped"
                self._respond()

    def _respond(self) -> None:
        # No other thread may touch a registered sender: Triton crashes if `is_cancelled` races
        # the same request's final send.
        try:
            for kind, handle, payload in self._engine.messages:
                if kind not in (Kind.POLL, Kind.ALIVE):
                    self._send(kind, handle, payload)
                elif kind == Kind.POLL and self._senders[handle].is_cancelled():
                    with self._lock:
                        self._engine.write(Kind.CANCELLED, handle)
        except Exception as error:  # A frame is lost, as when /dev/shm is full, so all must end.
            announce(f"Relaying a reply failed: {error!a}")
        with self._lock:
            self._running = False
        while self._senders:
            with contextlib.suppress(Exception):
                _fail(self._senders.popitem()[1], ENGINE_STOPPED)
        self._engine.stop()

    def _send(self, kind: Kind, handle: int, payload: bytes) -> None:
        if kind in (Kind.REPLY, Kind.STOCK_REPLY):
            self._senders[handle].send(_response(kind, payload))
        elif kind == Kind.ERROR:
            _fail(self._senders.pop(handle), payload.decode("utf-8"))
        else:
            response = None if kind == Kind.CLOSE else _response(kind, payload)
            self._senders.pop(handle).send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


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
