"""Calls one version of a model on one replica, with tensors as KServe's clients send them."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from llmserve.backends.loaded import LoadedModel
from llmserve.backends.recognition import should_list_tensor_model
from llmserve.logs import log
from llmserve.protocol.errors import GenerationFailed, InvalidRequest, Unavailable
from llmserve.triton.base import Result, TensorRequest, Triton, is_dead_stub
from llmserve.triton.declared import inputs_of, outputs_of
from llmserve.triton.errors import TritonError, TritonInvalidArgument, TritonUnavailable
from llmserve.triton.tensors import as_plain

# These mark an exception that a Python model did not catch, which is not for clients to read.
_UNCAUGHT = re.compile(r"Failed to process the request| At: /")
# Triton cannot rank these, and release 2.51 crashes when it is asked to rank strings.
_UNRANKED = ("BYTES", "BOOL", "FP16", "BF16")


class TensorBackend:
    def __init__(self, replica: str, triton: Triton, loaded: LoadedModel, timeout: float) -> None:
        self.loaded = loaded
        self.inputs, self.outputs = inputs_of(loaded.config), outputs_of(loaded.config)
        self.has_text = False
        """The model, or a step of it, generates text, and so must be called through /v1."""
        self._replica, self._triton, self._timeout = replica, triton, timeout
        self._deadlines: set[asyncio.Timeout] = set()

    @property
    def takes_calls(self) -> bool:
        return not self.has_text and should_list_tensor_model(self.loaded.signature)

    @property
    def is_idle(self) -> bool:
        return not self._deadlines

    async def is_ready(self) -> bool:
        with contextlib.suppress(TritonError):
            return await self._triton.is_ready(self.loaded.model)
        return False

    async def config(self) -> dict[str, Any]:
        with self._translated_errors():
            return as_plain(await self._triton.config(self.loaded.model))

    async def statistics(self) -> dict[str, Any]:
        with self._translated_errors():
            return await self._triton.statistics(self.loaded.model)

    async def call(self, call: TensorRequest) -> Result:
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                self._deadlines.add(deadline)
                with self._translated_errors():
                    return await self._triton.call(self.loaded.model, call)
        except TimeoutError:
            raise Unavailable("The model has stopped answering.") from None
        finally:
            self._deadlines.discard(deadline)

    def fail_all(self, reason: str) -> None:
        self.close()

    def close(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def check(self, call: TensorRequest) -> None:
        """Raises `InvalidRequest`. Triton checks most of this too, but may not name the tensor."""
        if self.has_text:
            raise InvalidRequest("This model generates text: call it through /v1.")
        if self.loaded.config.model_transaction_policy.decoupled:
            raise InvalidRequest("This model is decoupled: it can only be called over gRPC.")
        sides = ("input", call.inputs, self.inputs), ("output", call.outputs, self.outputs)
        for kind, given, declared in sides:
            if unknown := given.keys() - declared.keys():
                known = ", ".join(declared)
                raise InvalidRequest(f"The model has no {kind} {min(unknown)!r}. It has: {known}.")
        for name, spec in self.inputs.items():
            if tensor := call.inputs.get(name):
                if not spec.fits(tensor.datatype, tensor.shape):
                    sent = f"{tensor.datatype} {list(tensor.shape)}"
                    raise InvalidRequest(f"The input {name!r} must be {spec.form}, not {sent}.")
            elif not spec.is_optional:
                raise InvalidRequest(f"The input {name!r} is missing.")
        for name, classes in call.outputs.items():
            if classes and (datatype := self.outputs[name].datatype) in _UNRANKED:
                raise InvalidRequest(f"The output {name!r} is {datatype}, so it has no classes.")
        self._check_batch(call)

    def _check_batch(self, call: TensorRequest) -> None:
        config = self.loaded.config
        batched = (i.name for i in config.input if config.max_batch_size and not i.is_shape_tensor)
        sizes = [(name, call.inputs[name].shape[0]) for name in batched if name in call.inputs]
        for name, size in sizes:
            found = f"The input {name!r} has a batch of {size}"
            if not 1 <= size <= config.max_batch_size:
                limit = config.max_batch_size
                raise InvalidRequest(f"{found}, but the model takes from 1 to {limit}.")
            if size != sizes[0][1]:
                raise InvalidRequest(f"{found}, but {sizes[0][0]!r} has one of {sizes[0][1]}.")

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except TritonError as error:
            reason, name = str(error), self.loaded.model.name
            is_for_clients = not _UNCAUGHT.search(reason)
            if isinstance(error, TritonInvalidArgument) and is_for_clients:
                raise InvalidRequest(reason) from error
            log.error("%s on %s: %r", name, self._replica, reason)
            if isinstance(error, TritonUnavailable) or is_dead_stub(reason):
                raise Unavailable("The model is unavailable, or its queue is full.") from error
            detail = reason if is_for_clients else "the server's log says why"
            raise GenerationFailed(f"The model failed: {detail}") from error
