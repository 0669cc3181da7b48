"""One version of a model on one replica, as KServe's clients see it."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

from llmserve.backends.neighbours import LoadedModel
from llmserve.backends.recognition import is_worth_serving
from llmserve.control.replica import Replica
from llmserve.protocol.errors import GenerationFailed, InvalidRequest, Unavailable
from llmserve.triton.base import Call, Result, is_dead_stub
from llmserve.triton.declared import inputs_of, outputs_of
from llmserve.triton.errors import TritonError, TritonRefusal, TritonUnavailable
from llmserve.triton.tensors import as_plain

log = logging.getLogger("llmserve")

# What a Python model raised, as against what it chose to say.
_UNCAUGHT = re.compile(r"Failed to process the request| At: /")
# Asked for the top classes of strings, Triton 2.51 crashes.
_UNRANKED = ("BYTES", "BOOL", "FP16", "BF16")


class TensorBackend:
    def __init__(self, replica: Replica, loaded: LoadedModel, timeout: float) -> None:
        self.replica, self.loaded = replica, loaded
        self.version = int(loaded.model.version)
        self.inputs, self.outputs = inputs_of(loaded.config), outputs_of(loaded.config)
        self.is_text = False
        """Whether it, or a step of it, generates text."""
        self.is_worth_serving = is_worth_serving(loaded.signature)
        self.started = self.failed = 0
        self._timeout = timeout
        self._deadlines: set[asyncio.Timeout] = set()

    @property
    def load(self) -> int:
        return len(self._deadlines)

    async def is_ready(self) -> bool:
        with contextlib.suppress(TritonError):
            return await self.replica.triton.is_ready(self.loaded.model)
        return False

    async def config(self) -> dict[str, Any]:
        with self._translated_errors():
            return as_plain(await self.replica.triton.config(self.loaded.model))

    async def statistics(self) -> dict[str, Any]:
        with self._translated_errors():
            return await self.replica.triton.statistics(self.loaded.model)

    async def call(self, call: Call) -> Result:
        self._check(call)
        self.started += 1
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                self._deadlines.add(deadline)
                with self._translated_errors():
                    return await self.replica.triton.call(self.loaded.model, call)
        except TimeoutError:
            raise Unavailable("The model has stopped answering.") from None
        finally:
            self._deadlines.discard(deadline)

    def fail_all(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _check(self, call: Call) -> None:
        """Triton would refuse most of this too, but does not always say which tensor it means."""
        if self.is_text:
            raise InvalidRequest("This model generates text: call it through /v1.")
        if self.loaded.config.model_transaction_policy.decoupled:
            raise InvalidRequest("This model is decoupled: it can only be called over gRPC.")
        for kind, given, declared in (
            ("input", call.inputs, self.inputs),
            ("output", call.outputs, self.outputs),
        ):
            for name in sorted(given.keys() - declared.keys()):
                known = ", ".join(declared)
                raise InvalidRequest(f"The model has no {kind} {name!r}. It has: {known}.")
        for name, wanted in self.inputs.items():
            if tensor := call.inputs.get(name):
                if not wanted.fits(tensor.datatype, tensor.shape):
                    sent = f"{tensor.datatype} {list(tensor.shape)}"
                    raise InvalidRequest(f"The input {name!r} must be {wanted.form}, not {sent}.")
            elif not wanted.is_optional:
                raise InvalidRequest(f"The input {name!r} is missing.")
        for name in (name for name, classes in call.outputs.items() if classes):
            if (datatype := self.outputs[name].datatype) in _UNRANKED:
                raise InvalidRequest(f"The output {name!r} is {datatype}, so it has no classes.")
        self._check_batch(call)

    def _check_batch(self, call: Call) -> None:
        config = self.loaded.config
        batched = (i.name for i in config.input if config.max_batch_size and not i.is_shape_tensor)
        sizes = [(name, call.inputs[name].shape[0]) for name in batched if name in call.inputs]
        for name, size in sizes:
            if not 1 <= size <= config.max_batch_size:
                fault = f"the model takes from 1 to {config.max_batch_size}"
            elif size != sizes[0][1]:
                fault = f"{sizes[0][0]!r} has one of {sizes[0][1]}"
            else:
                continue
            raise InvalidRequest(f"The input {name!r} has a batch of {size}, but {fault}.")

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except TritonError as error:
            reason, name = str(error), self.loaded.model.name
            is_for_clients = not _UNCAUGHT.search(reason)
            if isinstance(error, TritonRefusal) and is_for_clients:
                raise InvalidRequest(reason) from error
            log.error("%s on %s: %r", name, self.replica.name, reason)
            if isinstance(error, TritonUnavailable) or is_dead_stub(reason):
                raise Unavailable("The model is unavailable, or its queue is full.") from error
            told = reason if is_for_clients else "the server's log says why"
            raise GenerationFailed(f"The model failed: {told}") from error
