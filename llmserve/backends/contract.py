"""A tensor contract that is not ours: how a request is spelled in it, and how to read the reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from llmserve.protocol.card import Feature, TextInput
from llmserve.protocol.delta import Delta, failed
from llmserve.protocol.tasks import Generate, Task
from llmserve.tokenization.vocabulary import Vocabulary
from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature, Tensor

Values = Mapping[str, Any]
"""Tensors by name, as Python values. An output is a flat list."""

_TOO_LONG = re.compile(r"maximum (model|context|input) length|exceed max_(num_tokens|seq_len)")
_GONE = re.compile(r"unknown model|not at ready state|is not ready|unhealthy|maximum queue size")


class Reader(Protocol):
    """Made for one request."""

    def feed(self, outputs: Values) -> Delta: ...

    def end(self) -> Delta:
        """The last delta, if `feed` has returned none that was."""


@dataclass(frozen=True)
class Contract(ABC):
    """No I/O. What tensors cannot tell is found by trying variants: see `probing.py`."""

    engine: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]] = ()
    needs_context_length: ClassVar[bool] = False
    """The engine cuts a reply at its own limit without saying so."""

    model: ModelVersion
    signature: Signature
    vocabulary: Vocabulary
    adapters: Mapping[str, str]

    @property
    @abstractmethod
    def features(self) -> frozenset[Feature]: ...

    @property
    def max_beam_width(self) -> int:
        return 0

    @property
    def text_input(self) -> TextInput | None:
        return TextInput()

    def translate(self, task: Task) -> tuple[Values, Reader]:
        """Returns a task's inputs and its reader. A contract with other tasks extends this."""
        assert isinstance(task, Generate)
        return self.inputs(task), self.reader(task)

    @abstractmethod
    def inputs(self, task: Generate) -> Values:
        """Only those that the model declares are sent. May raise `InvalidRequest`."""

    @abstractmethod
    def reader(self, task: Generate) -> Reader: ...

    def working_variants(self) -> Iterator[Self]:
        """If there are several, the first that answers is used."""
        yield self

    def guided_variants(self) -> Iterator[Self]:
        """Ways in which it might enforce a guide."""
        return iter(())

    def retry(self, task: Task, error: str) -> Values | None:
        """More inputs, with which a request that failed before its first token would work."""
        return None

    def stopper(self) -> tuple[ModelVersion, Mapping[str, Tensor]] | None:
        """What to send under a request's id to stop it, if cancelling the call does not."""
        return None

    def failure(self, error: str) -> Delta:
        """A backend's errors can hold tracebacks and paths, so clients never get their text."""
        if _TOO_LONG.search(error):
            return failed("too_long", "The prompt is above the engine's maximum context length.")
        if _GONE.search(error):
            return failed("unavailable", "Triton could not run the model.")
        return failed("failed", "The engine failed to generate.")

    def _features_by_tensor(self, **tensors: str) -> frozenset[Any]:
        return frozenset(feature for feature, name in tensors.items() if self.signature.takes(name))
