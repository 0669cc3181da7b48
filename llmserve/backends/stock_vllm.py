"""Serves every release of Triton's stock vLLM backend."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from llmserve.backends.contract import Contract, Reader, Values
from llmserve.backends.text_reader import TextReader
from llmserve.protocol.card import SAMPLING_FEATURES, Feature
from llmserve.protocol.delta import Delta, Logprobs, Prefill, failed
from llmserve.protocol.tasks import Embed, Generate, Task
from llmserve.triton.tensors import Signature

_CONSTRAINT_KEYS = ("structured_outputs", "guided_decoding")


@dataclass(frozen=True)
class StockVllm(Contract):
    engine: ClassVar = "stock vLLM"

    constraint_key: str | None = None

    @staticmethod
    def fits(signature: Signature) -> bool:
        return signature.takes("text_input", "sampling_parameters")

    @property
    def features(self) -> frozenset[Feature]:
        # The backend leaves the keys of `logit_bias` as strings, which vLLM cannot use.
        sampling = SAMPLING_FEATURES - {"logit_bias"}
        logprobs = self._features_by_tensor(
            logprobs="return_logprobs", top_logprobs="return_logprobs"
        )
        return sampling | logprobs | {"tools", "special_tokens"}

    @property
    def may_embed(self) -> bool:
        return self.signature.takes("embedding_request")

    def with_adapters(self) -> Self:
        return self  # The backend loads them itself, and a request names one.

    def guided_variants(self) -> Iterator[Self]:
        return (replace(self, constraint_key=key) for key in _CONSTRAINT_KEYS)

    def translate(self, task: Task) -> tuple[Values, Reader]:
        if not isinstance(task, Embed):
            return super().translate(task)
        inputs = {"text_input": "", "embedding_request": json.dumps({"input": task.prompt})}
        return inputs, _EmbeddingReader(task)

    def inputs(self, task: Generate) -> Values:
        return {
            "text_input": task.text,
            # Without streaming, a cancelled request would look like a finished one.
            "stream": self.signature.decoupled,
            "exclude_input_in_output": True,
            "sampling_parameters": json.dumps(self._parameters(task)),
            "return_finish_reason": True,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
            "return_logprobs": task.logprobs is not None,
        }

    def reader(self, task: Generate) -> Reader:
        text = TextReader(task, self.vocabulary)
        return text if task.logprobs is None else _LogprobsReader(text, task.logprobs)

    def failure(self, error: str) -> Delta:
        # The backend says only this about any parameter that it could not parse.
        if "has no attribute 'lora_name'" in error:
            message = "vLLM refused a sampling parameter or the constraint. Triton's log says why."
            return failed("invalid", message)
        if error.startswith("LoRA "):
            return failed("unavailable", "The model has not loaded this adapter.", "model")
        return super().failure(error)

    def _parameters(self, task: Generate) -> dict[str, Any]:
        """Returns `sampling_parameters` without unset keys, as the backend cannot cast `null`."""
        parameters: dict[str, Any] = msgspec.to_builtins(task.sampling)
        if task.sampling.greedy:
            parameters |= {"temperature": 0.0, "top_p": 1.0}
        parameters |= {
            "max_tokens": task.max_tokens,
            "logprobs": task.logprobs,
            "lora_name": task.adapter,
        }
        if task.special_tokens:
            parameters |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        if self.constraint_key and task.is_constrained:
            parameters[self.constraint_key] = json.dumps(_constraint(task))  # It is nested JSON.
        return {key: value for key, value in parameters.items() if value is not None}


def _constraint(task: Generate) -> dict[str, Any]:
    if not (guide := task.guide):
        return {"grammar": task.grammar}
    return {guide.kind: json.loads(guide.source) if guide.kind == "choice" else guide.source}


class _LogprobsReader:
    """Log probabilities name their tokens, so this reply is read as ids rather than as text."""

    def __init__(self, text: TextReader, alternatives: int) -> None:
        self._text = text
        self._alternatives = alternatives
        self.end = text.end

    def feed(self, outputs: Values) -> Delta:
        delta = self._text.feed(outputs)
        delta.chunk, delta.logprobs = None, []
        for position in json.loads(outputs["logprobs"][0]):
            token, sampled = next(iter(position.items()))  # Rank 1 is merely the likeliest.
            ranked = sorted(position.items(), key=lambda item: -item[1]["logprob"])
            top_logprobs = [(int(other), entry["logprob"]) for other, entry in ranked]
            delta.tokens.append(int(token))
            delta.logprobs.append(Logprobs(sampled["logprob"], top_logprobs[: self._alternatives]))
        return delta


class _EmbeddingReader:
    def __init__(self, task: Embed) -> None:
        self._tokens = len(task.prompt)

    def feed(self, outputs: Values) -> Delta:
        vector = np.array(json.loads(outputs["text_output"][0]), "<f4")
        return Delta([], "stop", prefill=Prefill(self._tokens, embedding=vector.tobytes()))

    def end(self) -> Delta:
        return failed("failed", "The engine sent no embedding.")
