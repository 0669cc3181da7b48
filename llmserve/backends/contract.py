"""Defines a tensor contract: how to encode a task for another backend, and to read its reply.

To add a contract, subclass `Contract` in a module of its own and list it in `recognition.py`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from llmserve.backends.base import CannotServe
from llmserve.backends.loaded import PipelineParts
from llmserve.protocol.card import Feature, TextInput
from llmserve.protocol.delta import Delta, failed
from llmserve.protocol.tasks import Generate, Task
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature, Tensors

Values = Mapping[str, Any]
"""Maps tensor names to Python values. An output is a flat list."""

_TOO_LONG = re.compile(r"maximum (model|context|input) length|exceed max_(num_tokens|seq_len)")
_UNAVAILABLE = re.compile(
    r"unknown model|not at ready state|is not ready|unhealthy|maximum queue size"
)


class Reader(Protocol):
    """Turns the responses to one request into deltas."""

    def feed(self, outputs: Values) -> Delta: ...

    def end(self) -> Delta:
        """Returns the last delta, for a reply that ended before `feed` returned one."""


@dataclass(frozen=True)
class Contract(ABC):
    """A contract never calls Triton. `probing.py` tries its variants to learn the rest."""

    engine: ClassVar[str]
    """Errors and the model card use this name."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """Requests ask for these output tensors, or for all if none is listed."""
    on_gpu: ClassVar[bool] = True
    needs_context_length: ClassVar[bool] = False
    """Set this if the engine cuts a reply at its own limit without saying so."""
    may_ignore: ClassVar[frozenset[Feature]] = frozenset()
    """The backend may accept these sampling fields and ignore them, so a probe tries each."""

    model: ModelVersion
    signature: Signature
    vocabulary: Vocabulary
    adapters: Mapping[str, str]

    @staticmethod
    @abstractmethod
    def fits(signature: Signature) -> bool:
        """Says whether a model with these tensors follows this contract."""

    @property
    @abstractmethod
    def features(self) -> frozenset[Feature]: ...

    @property
    def max_beam_width(self) -> int:
        return 0

    @property
    def text_input(self) -> TextInput | None:
        return TextInput()

    @property
    def may_embed(self) -> bool:
        """Says whether `translate` takes `Embed`. A probe finds out whether the model does."""
        return False

    def with_parts(self, parts: PipelineParts) -> Self:
        """Returns the contract, adjusted to the other models that this model calls."""
        return self

    def with_adapters(self) -> Self:
        """Returns the contract, ready to send its `adapters`, or raises `CannotServe`."""
        if not any(map(self.signature.takes, ("lora_task_id", "lora_path"))):
            raise CannotServe("it is given adapters, but has no input for one")
        if not all(self.adapters.values()):
            raise CannotServe("on TensorRT-LLM, each of its adapters needs a folder")
        return self

    def translate(self, task: Task) -> tuple[Values, Reader]:
        """Returns a task's inputs and its reader. A contract with other tasks extends this."""
        assert isinstance(task, Generate)
        return self.inputs(task), self.reader(task)

    @abstractmethod
    def inputs(self, task: Generate) -> Values:
        """Returns the inputs, or raises `InvalidRequest`. Only declared inputs are sent."""

    @abstractmethod
    def reader(self, task: Generate) -> Reader: ...

    def working_variants(self) -> Iterator[Self]:
        """Yields the variants to try. The first that answers a request is used."""
        yield self

    def guided_variants(self) -> Iterator[Self]:
        """Yields the variants that might enforce a guide."""
        return iter(())

    def retry(self, task: Task, error: str) -> Values | None:
        """Returns extra inputs with which to retry a request that failed before any output."""
        return None

    def stop_request(self) -> tuple[ModelVersion, Tensors] | None:
        """Returns what to send under a request's id to stop it, if cancelling is not enough."""
        return None

    def failure(self, error: str) -> Delta:
        """Classifies an error. Its text can hold tracebacks and paths, so no client gets it."""
        if _TOO_LONG.search(error):
            return failed("too_long", "The prompt is above the engine's maximum context length.")
        if _UNAVAILABLE.search(error):
            return failed("unavailable", "Triton could not run the model.")
        return failed("failed", "The engine failed to generate.")

    def _features_by_tensor(self, **tensors: str) -> frozenset[Any]:
        return frozenset(feature for feature, name in tensors.items() if self.signature.takes(name))
