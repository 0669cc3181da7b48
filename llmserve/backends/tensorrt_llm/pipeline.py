"""`ensemble` and `tensorrt_llm_bls`, for when their core model cannot be called instead."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from llmserve.backends.contract import Reader, Values
from llmserve.backends.tensorrt_llm.engine import EngineContract, temperature_k_p
from llmserve.backends.text_reader import TextReader
from llmserve.protocol.card import TextInput
from llmserve.protocol.tasks import Generate
from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature, Tensor

_DRAFT_TOKENS = 4


@dataclass(frozen=True)
class Pipeline(EngineContract):
    outputs: ClassVar = ("text_output", "num_input_tokens", "num_output_tokens")

    adds_special_tokens: bool = True
    core: tuple[ModelVersion, Signature] | None = None
    """An ensemble's. It passes on a request's id but not its cancellation. BLS passes neither."""

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes("text_input", "max_tokens", "stop_words", "bad_words")

    @property
    def text_input(self) -> TextInput:
        return TextInput(self.adds_special_tokens)

    def inputs(self, task: Generate) -> Values:
        temperature, top_k, top_p = temperature_k_p(task.sampling)
        return {
            **self._shared_inputs(task),
            "text_input": task.text,
            "max_tokens": task.max_tokens,
            "stream": self._streams,
            "end_id": next(iter(self.vocabulary.end_tokens), None),
            "stop_words": list(self._endings[1:]) or None,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "num_draft_tokens": _DRAFT_TOKENS if self._drafts else None,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }

    def reader(self, task: Generate) -> Reader:
        return TextReader(task, self.vocabulary, cumulative=self._streams, endings=self._endings)

    def stopper(self) -> tuple[ModelVersion, Mapping[str, Tensor]] | None:
        if not self.core:
            return None
        model, signature = self.core
        stop = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
        return model, signature.tensors(stop)

    @property
    def _streams(self) -> bool:
        """Without `accumulate_tokens` each chunk is decoded alone, losing spaces and characters."""
        accumulates = self.signature.parameters.get("accumulate_tokens", "").lower()
        return self.signature.decoupled and accumulates in ("true", "yes", "1") and not self._drafts

    @property
    def _drafts(self) -> bool:
        return "tensorrt_llm_draft_model_name" in self.signature.parameters

    @property
    def _endings(self) -> tuple[str, ...]:
        return tuple(self.vocabulary.decode([token]) for token in self.vocabulary.end_tokens)
