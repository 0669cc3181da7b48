"""Serves the Python model over TensorRT-LLM's LLM API, the only kind from release 1.3 on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from llmserve.backends.base import CannotServe
from llmserve.backends.contract import Contract, Reader, Values
from llmserve.backends.tensorrt_llm.adapters import task_id_for
from llmserve.backends.tensorrt_llm.inflight_batcher import sampling_inputs
from llmserve.backends.text import seed_for
from llmserve.backends.text_reader import TextReader
from llmserve.protocol.card import Feature
from llmserve.protocol.tasks import Generate
from llmserve.repository.releases import NO_LLM_API_ADAPTERS
from llmserve.triton.tensors import Signature

_SETTINGS = ("temperature", "top_k", "top_p", "seed", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class LlmApi(Contract):
    engine: ClassVar = "TensorRT-LLM"
    # Up to 1.2.1 the default sampler does, and `sampler_type` can select one that does not.
    may_ignore: ClassVar = frozenset({"seed", "presence_penalty", "frequency_penalty"})

    streams: bool = False

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes("text_input", "sampling_param_max_tokens")

    @property
    def features(self) -> frozenset[Feature]:
        tensors = {name: f"sampling_param_{name}" for name in _SETTINGS}
        return self._features_by_tensor(**tensors) | {"tools"}

    def with_adapters(self) -> Self:
        if not self.signature.takes("lora_path"):
            raise CannotServe(NO_LLM_API_ADAPTERS)
        return super().with_adapters()

    def working_variants(self) -> Iterator[Self]:
        """Tries streaming first, but some releases fail every streamed request."""
        if self.signature.decoupled:
            yield replace(self, streams=True)
        yield self

    def inputs(self, task: Generate) -> Values:
        sampling = task.sampling
        temperature, top_k, top_p = sampling_inputs(sampling)
        settings = {
            "max_tokens": task.max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed_for(sampling),
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "exclude_input_from_output": True,
        }
        return {
            **{f"sampling_param_{name}": value for name, value in settings.items()},
            **(self._adapter(task.adapter) if task.adapter else {}),
            "text_input": task.text,
            "streaming": self.streams,
            "return_finish_reason": True,
        }

    def reader(self, task: Generate) -> Reader:
        return TextReader(task, self.vocabulary, cumulative=True)

    def _adapter(self, name: str) -> Values:
        path = self.adapters[name]
        return {"lora_id": task_id_for(path.encode()), "lora_name": name, "lora_path": path}
