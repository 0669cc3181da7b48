"""Serves `ensemble` and `tensorrt_llm_bls`, when their core model cannot be called instead."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from llmserve.backends.contract import Reader, Values
from llmserve.backends.loaded import LoadedModel, PipelineParts
from llmserve.backends.tensorrt_llm.inflight_batcher import InflightBatcher, sampling_inputs
from llmserve.backends.text_reader import TextReader
from llmserve.protocol.card import TextInput
from llmserve.protocol.tasks import Generate
from llmserve.triton.base import ModelVersion
from llmserve.triton.tensors import Signature, Tensors

_DRAFT_TOKENS = 4


@dataclass(frozen=True)
class EnsembleOrBls(InflightBatcher):
    outputs: ClassVar = ("text_output", "num_input_tokens", "num_output_tokens")

    adds_special_tokens: bool = True
    core: LoadedModel | None = None
    """An ensemble passes a request's id to this model, but no cancellation. BLS passes neither."""

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes("text_input", "max_tokens", "stop_words", "bad_words")

    @property
    def text_input(self) -> TextInput:
        return TextInput(self.adds_special_tokens)

    def with_parts(self, parts: PipelineParts) -> Self:
        core = parts.cores[0] if parts.cores and self.signature.is_ensemble else None
        return replace(self, adds_special_tokens=parts.adds_special_tokens, core=core)

    def inputs(self, task: Generate) -> Values:
        temperature, top_k, top_p = sampling_inputs(task.sampling)
        return {
            **self._shared_inputs(task),
            "text_input": task.text,
            "max_tokens": task.max_tokens,
            "stream": self._streams,
            "end_id": next(iter(self.vocabulary.end_tokens), None),
            "stop_words": list(self._end_words[1:]) or None,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "num_draft_tokens": _DRAFT_TOKENS if self._drafts else None,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }

    def reader(self, task: Generate) -> Reader:
        stops = self._end_words
        return TextReader(task, self.vocabulary, cumulative=self._streams, stop_words=stops)

    def stop_request(self) -> tuple[ModelVersion, Tensors] | None:
        if not self.core:
            return None
        stop = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
        return self.core.model, self.core.signature.tensors(stop)

    @property
    def _streams(self) -> bool:
        """Without `accumulate_tokens` each chunk is decoded alone, losing spaces and characters."""
        accumulates = self.signature.parameters.get("accumulate_tokens", "").lower()
        return self.signature.decoupled and accumulates in ("true", "yes", "1") and not self._drafts

    @property
    def _drafts(self) -> bool:
        return "tensorrt_llm_draft_model_name" in self.signature.parameters

    @property
    def _end_words(self) -> tuple[str, ...]:
        return tuple(self.vocabulary.decode([token]) for token in self.vocabulary.end_tokens)
