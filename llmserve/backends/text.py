"""Serves any model with `text_input`, `text_output` and a tensor for each of its settings."""

import secrets
from dataclasses import dataclass
from typing import Any, ClassVar

from llmserve.backends.contract import Contract, Reader, Values
from llmserve.backends.text_reader import TextReader
from llmserve.protocol.card import SAMPLING_FEATURES, Feature
from llmserve.protocol.tasks import Generate, Sampling
from llmserve.triton.tensors import Signature

_SETTINGS = SAMPLING_FEATURES - {"logit_bias"}


@dataclass(frozen=True)
class PlainText(Contract):
    engine: ClassVar = "text"
    on_gpu: ClassVar = False

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes("text_input") and "text_output" in signature.outputs

    @property
    def features(self) -> frozenset[Feature]:
        return self._features_by_tensor(**{name: name for name in _SETTINGS}) | {"tools"}

    def inputs(self, task: Generate) -> Values:
        settings: dict[str, Any] = {name: getattr(task.sampling, name) for name in _SETTINGS}
        return settings | {
            "seed": seed_for(task.sampling, bits=31),
            "text_input": task.text,
            "max_tokens": task.max_tokens,
            "stream": self.signature.decoupled,
            "exclude_input_in_output": True,
            "return_finish_reason": True,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }

    def reader(self, task: Generate) -> Reader:
        obeys_limit = self.signature.takes("max_tokens")
        return TextReader(task, self.vocabulary, obeys_limit=obeys_limit)


def seed_for(sampling: Sampling, bits: int = 63) -> int:
    """Returns the seed, or a random one: many backends default to 0 and repeat their replies."""
    return secrets.randbits(bits) if sampling.seed is None else sampling.seed % 2**bits
