"""Serves the core `tensorrt_llm` model, which alone takes token ids and can be cancelled."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from llmserve.backends.contract import Reader, Values
from llmserve.backends.tensorrt_llm.inflight_batcher import InflightBatcher, sampling_inputs
from llmserve.protocol.card import Feature
from llmserve.protocol.delta import Beam, Delta, Logprobs, failed
from llmserve.protocol.tasks import BeamSearch, Generate, Task
from llmserve.triton.tensors import Signature


@dataclass(frozen=True)
class CoreModel(InflightBatcher):
    outputs: ClassVar = ("output_ids", "sequence_length", "output_log_probs", "cum_log_probs")

    @staticmethod
    def fits(signature: Signature) -> bool:
        takes_ids = signature.takes("input_ids", "input_lengths", "request_output_len")
        return takes_ids and "output_ids" in signature.outputs

    @property
    def features(self) -> frozenset[Feature]:
        optional = self._features_by_tensor(logit_bias="embedding_bias")
        # By default, logprobs are normalised over the top k, so every greedy token looks certain.
        if self.signature.parameters.get("normalize_log_probs", "").lower() in ("false", "0"):
            optional |= self._features_by_tensor(logprobs="return_log_probs")
        return super().features | optional | {"ignore_eos", "special_tokens"}

    @property
    def max_beam_width(self) -> int:
        width = self.signature.parameters.get("max_beam_width", "")
        can_score = self.signature.takes("beam_width", "return_log_probs")
        return int(width) if can_score and width.isdecimal() and int(width) > 1 else 0

    @property
    def text_input(self) -> None:
        return None

    def translate(self, task: Task) -> tuple[Values, Reader]:
        if not isinstance(task, BeamSearch):
            return super().translate(task)
        plain = Generate(task.prompt, task.max_tokens, task.sampling, adapter=task.adapter)
        inputs = {
            **self.inputs(plain),
            "beam_width": task.width,
            "len_penalty": task.length_penalty,
            "temperature": task.sampling.temperature,
            "streaming": False,  # A stream would repeat every beam at each step.
            "return_log_probs": True,
            **dict.fromkeys(["runtime_top_k", "runtime_top_p"]),
        }
        return inputs, _BeamReader(plain, self._end_tokens(plain))

    def inputs(self, task: Generate) -> Values:
        temperature, top_k, top_p = sampling_inputs(task.sampling)
        # There is one `end_id`. A model's other end tokens go as stop words of one token each.
        end, *others = self._end_tokens(task) or [-1]
        return {
            **self._shared_inputs(task),
            "input_ids": task.prompt,
            "input_lengths": len(task.prompt),
            "request_output_len": task.max_tokens,
            "streaming": self.signature.decoupled,
            "end_id": end,
            "stop_words_list": [others, list(range(1, len(others) + 1))] if others else None,
            "temperature": temperature,
            "runtime_top_k": top_k,
            "runtime_top_p": top_p,
            "embedding_bias": self._bias(task),
            "return_log_probs": task.logprobs is not None,
        }

    def reader(self, task: Generate) -> Reader:
        return _TokenReader(task, self._end_tokens(task))

    def _end_tokens(self, task: Generate) -> list[int]:
        return [] if task.sampling.ignore_eos else self.vocabulary.end_tokens

    def _bias(self, task: Generate) -> Any:
        if not (given := task.sampling.logit_bias):
            return None
        bias = np.zeros(self.vocabulary.size, np.float32)
        bias[list(given)] = list(given.values())
        return bias


class _TokenReader:
    def __init__(self, task: Generate, end_tokens: list[int]) -> None:
        self._task = task
        self._end_tokens = end_tokens
        self._count = 0

    def feed(self, outputs: Values) -> Delta:
        tokens = outputs["output_ids"][: outputs["sequence_length"][0]]
        delta = Delta(tokens, "stop" if tokens and tokens[-1] in self._end_tokens else None)
        start, self._count = self._count, self._count + len(tokens)
        if self._task.logprobs is not None:
            # Unlike the ids, these come from the reply's start every time.
            logprobs = outputs["output_log_probs"] if tokens else ()
            delta.logprobs = [Logprobs(logprobs[at], []) for at in range(start, self._count)]
        return delta

    def end(self) -> Delta:
        """Infers the finish reason: the engine sends none, and leaves `end_id` out of a reply."""
        if self._count >= self._task.max_tokens or not self._end_tokens:
            return Delta([], "length")
        return Delta(self._end_tokens[:1], "stop")


class _BeamReader(_TokenReader):
    def feed(self, outputs: Values) -> Delta:
        lengths, padded, beams = outputs["sequence_length"], outputs["output_ids"], []
        rows = np.reshape(padded, (len(lengths), -1)).tolist()
        for row, length, score in zip(rows, lengths, outputs["cum_log_probs"], strict=True):
            tokens = row[:length]
            has_end = tokens and tokens[-1] in self._end_tokens
            is_whole = has_end or length >= self._task.max_tokens
            beams.append(Beam(tokens if is_whole else tokens + self._end_tokens[:1], score))
        return Delta([], "stop", beams=beams)

    def end(self) -> Delta:
        return failed("failed", "The engine returned no beams.")
